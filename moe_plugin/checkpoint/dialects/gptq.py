"""GPTQ: transposed, with eight 4-bit codes or four 8-bit ones of a row in each word."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from moe_plugin.checkpoint.dialects import bit_packing
from moe_plugin.checkpoint.dialects.base import Stored, Tensors
from moe_plugin.checkpoint.dialects.grouped import GroupedIntegers
from moe_plugin.core.weight import Weight


@dataclass(frozen=True)
class Gptq(GroupedIntegers):
    title = "GPTQ"
    rows_last = True
    zero_point_offset: int = 1  # v1 stores each zero point less one

    @classmethod
    def of(cls, scheme: Mapping[str, Any]) -> Self | None:
        version = scheme.get("checkpoint_format") or scheme.get("format") or "gptq"
        if "gptq" not in scheme["quant_method"] or scheme["bits"] not in (4, 8) or version not in ("gptq", "gptq_v2"):
            return None
        if (scheme.get("pack_dtype") or "int32") not in ("int32", "torch.int32"):
            return None
        return cls(
            scheme["bits"],
            scheme["group_size"],
            has_zero_points=not scheme.get("sym", True),
            is_activation_ordered=bool(scheme.get("desc_act")),
            zero_point_offset=1 if version == "gptq" else 0,
        )

    @property
    def tensors(self) -> Mapping[str, Stored]:
        return {"qweight": Stored(torch.int32, 1, 32 // self.bits), "scales": self.scale, "qzeros": self.zero_points}

    def read(self, tensors: Tensors, columns: int, bias: torch.Tensor | None) -> Weight:
        zero_point = None
        if self.has_zero_points:
            # The ones are subtracted from a whole word at once, so a zero point of 0 has borrowed from the next row's.
            ones = 0x11111111 if self.bits == 4 else 0x01010101
            words = (tensors["qzeros"].long() + self.zero_point_offset * ones).int()
            zero_point = bit_packing.unpack_words(words, self.bits).mT
        return self.weight(tensors["qweight"].mT, tensors["scales"].mT, zero_point, bias)
