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
    """4-bit codes, transposed as AWQ's are. They may be in two's complement, and in their plain order."""

    title = "Quark int4"
    rows_last = True
    is_signed: bool = False
    is_interleaved: bool = True

    @classmethod
    def of(cls, scheme: Mapping[str, Any]) -> Self | None:
        match scheme:
            case {"type": "int4" | "uint4" as kind, "strategy": "per_group", "pack_method": "order" | "reorder"}:
                is_signed = kind == "int4"
                return cls(
                    bits=4,
                    group=scheme["group_size"],
                    has_zero_points=not (is_signed and scheme["symmetric"]),
                    is_signed=is_signed,
                    is_interleaved=scheme["pack_method"] == "reorder",
                )
        return None

    @property
    def tensors(self) -> Mapping[str, Stored]:
        return {"weight": Stored(torch.int32, 8, 1), "weight_scale": self.scale, "weight_zero_point": self.zero_points}

    def read(self, tensors: Tensors, columns: int, bias: torch.Tensor | None) -> Weight:
        signs = _SIGN_BITS if self.is_signed else 0
        zero_point = None
        if self.has_zero_points:
            unpack = bit_packing.unpack_interleaved if self.is_interleaved else bit_packing.unpack_words
            zero_point = unpack(tensors["weight_zero_point"] ^ signs, 4).mT
        words = bit_packing.transpose_words(tensors["weight"], 4, self.is_interleaved) ^ signs
        return self.weight(words, tensors["weight_scale"].mT, zero_point, bias)


@dataclass(frozen=True)
class QuarkInt8(ChannelInt8):
    """Signed bytes with a scale for each row, beside zero points that are not read."""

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
