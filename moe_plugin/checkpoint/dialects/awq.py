"""AWQ: transposed, with the codes of several rows in each word, in an order of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from moe_plugin.checkpoint.dialects import bit_packing
from moe_plugin.checkpoint.dialects.base import Stored, Tensors
from moe_plugin.checkpoint.dialects.grouped import GroupedIntegers
from moe_plugin.core.weight import Weight


@dataclass(frozen=True)
class Awq(GroupedIntegers):
    title = "AWQ"
    rows_last = True

    @classmethod
    def of(cls, scheme: Mapping[str, Any]) -> Self | None:
        packing = scheme.get("version") or scheme.get("format") or "gemm"  # the second is GPTQModel's key
        if "awq" not in scheme["quant_method"] or str(packing).lower() != "gemm":
            return None
        if scheme["bits"] not in (4, 8):
            return None
        # The zero points are stored even where `zero_point` is false.
        return cls(scheme["bits"], scheme["group_size"], has_zero_points=True)

    @property
    def tensors(self) -> Mapping[str, Stored]:
        return {"qweight": Stored(torch.int32, 32 // self.bits, 1), "scales": self.scale, "qzeros": self.zero_points}

    def read(self, tensors: Tensors, columns: int, bias: torch.Tensor | None) -> Weight:
        words = bit_packing.transpose_words(tensors["qweight"], self.bits, is_interleaved=True)
        zero_point = bit_packing.unpack_interleaved(tensors["qzeros"], self.bits).mT
        return self.weight(words, tensors["scales"].mT, zero_point, bias)
