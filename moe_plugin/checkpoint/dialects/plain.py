"""Weights that are not quantized."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from moe_plugin.checkpoint.dialects.base import Dialect, Stored, Tensors
from moe_plugin.core.weight import Weight


@dataclass(frozen=True)
class Plain(Dialect):
    title = "16-bit"
    dtype: torch.dtype

    @classmethod
    def of(cls, scheme: Mapping[str, Any]) -> Self | None:
        return None if scheme["quant_method"] else cls(scheme["dtype"])

    @property
    def format(self) -> str:
        return "fp16" if self.dtype == torch.float16 else "bf16"

    @property
    def tensors(self) -> Mapping[str, Stored]:
        return {"weight": Stored(self.dtype)}

    def read(self, tensors: Tensors, columns: int, bias: torch.Tensor | None) -> Weight:
        weight = tensors["weight"]
        if weight.element_size() == 1 or not weight.is_floating_point():
            raise ValueError(f"its weight holds codes of {weight.dtype}, and it has no scales")
        if weight.dtype == torch.float32 and not weight.is_meta:
            raise ValueError("there is no fp32 format: pass --dtype bfloat16")
        if weight.dtype == torch.half:
            return Weight("fp16", weight, bias=bias)
        return Weight("bf16", weight.bfloat16(), bias=bias)
