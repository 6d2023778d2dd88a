"""compressed-tensors' integers, packed along the rows of a matrix."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from moe_plugin.checkpoint.dialects import bit_packing
from moe_plugin.checkpoint.dialects.base import ALL, Stored, Tensors
from moe_plugin.checkpoint.dialects.grouped import GroupedIntegers
from moe_plugin.core.weight import Weight


@dataclass(frozen=True)
class PackQuantized(GroupedIntegers):
    title = "compressed-tensors integers"

    @classmethod
    def of(cls, scheme: Mapping[str, Any]) -> Self | None:
        match scheme:
            case {
                "format": "pack-quantized",
                "type": "int",
                "num_bits": 4 | 8 as bits,
                "strategy": "group" | "channel",
            }:
                is_ordered = scheme.get("actorder") in (True, "group", "dynamic")
                return cls(bits, scheme.get("group_size") or ALL, not scheme["symmetric"], is_ordered)
        return None

    @property
    def tensors(self) -> Mapping[str, Stored]:
        tensors = {"weight_packed": Stored(torch.int32, 1, 32 // self.bits), "weight_scale": self.scale}
        return tensors | ({"weight_zero_point": self.zero_points} if self.has_zero_points else {})

    def read(self, tensors: Tensors, columns: int, bias: torch.Tensor | None) -> Weight:
        zero_point = None
        if self.has_zero_points:
            zero_point = bit_packing.unpack_words(tensors["weight_zero_point"].mT, self.bits).mT
        return self.weight(tensors["weight_packed"], tensors["weight_scale"], zero_point, bias)
