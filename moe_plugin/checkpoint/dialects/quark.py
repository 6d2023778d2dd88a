"""Quark's integers. Its floats are those of other dialects."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from moe_plugin.checkpoint.dialects import bit_packing
from moe_plugin.checkpoint.dialects.base import ALL, Stored, Tensors
from moe_plugin.checkpoint.dialects.channel_int8 import ChannelInt8
from moe_plugin.checkpoint.dialects.grouped import GroupedIntegers
from moe_plugin.core.weight import Weight

_SIGN_BITS = 0x88888888 - 2**32  # of a word's eight codes, as an int32


@dataclass(frozen=True)
class QuarkInt4(GroupedIntegers):
    """Transposed as AWQ is, but the codes may be in two's complement, and in their plain order."""

    title, rows_last = "Quark int4", True
    is_signed: bool = False
    is_interleaved: bool = True

    @classmethod
    def of(cls, scheme: Mapping[str, Any]) -> Self | None:
        match scheme:
            case {"type": "int4" | "uint4" as kind, "strategy": "per_group", "pack_method": "order" | "reorder"}:
                is_signed, is_interleaved = kind == "int4", scheme["pack_method"] == "reorder"
                return cls(
                    4, scheme["group_size"], not (is_signed and scheme["symmetric"]), False, is_signed, is_interleaved
                )
        return None

    @property
    def tensors(self) -> Mapping[str, Stored]:
        return {"weight": Stored(torch.int32, 8, 1), "weight_scale": self.scale, "weight_zero_point": self.zero_points}

    def read(self, tensors: Tensors, columns: int, bias: torch.Tensor | None) -> Weight:
        signs, zero_point = _SIGN_BITS * self.is_signed, None
        if self.has_zero_points:
            unpack = bit_packing.unpack_interleaved if self.is_interleaved else bit_packing.unpack_words
            zero_point = unpack(tensors["weight_zero_point"] ^ signs, 4).mT
        words = bit_packing.transpose_words(tensors["weight"], 4, self.is_interleaved) ^ signs
        return self.weight(words, tensors["weight_scale"].mT, zero_point, bias)


@dataclass(frozen=True)
class QuarkInt8(ChannelInt8):
    title = "Quark int8"

    @classmethod
    def of(cls, scheme: Mapping[str, Any]) -> Self | None:
        match scheme:
            case {"type": "int8", "strategy": "per_channel", "symmetric": True, "ch_axis": 0}:
                return cls()
        return None

    @property
    def tensors(self) -> Mapping[str, Stored]:
        return {**super().tensors, "weight_zero_point": Stored(torch.int8, 1, ALL, is_read=False)}
