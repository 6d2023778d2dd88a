"""E2M1 floats, two to a byte, with an fp8 scale for each 16 and one more for the matrix."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from moe_plugin.checkpoint.dialects.base import ONE_FLOAT, Dialect, Stored, Tensors
from moe_plugin.core.weight import Weight


@dataclass(frozen=True)
class Nvfp4(Dialect):
    title, format = "NVFP4", "nvfp4"
    is_modelopt: bool  # whose last scale multiplies, where that of compressed-tensors divides

    @classmethod
    def of(cls, scheme: Mapping[str, Any]) -> Self | None:
        match scheme:
            case {"quant_method": "modelopt", "quant_algo": "NVFP4" | "W4A16_NVFP4"}:
                return cls(is_modelopt=True) if scheme.get("group_size") in (None, 16) else None
            case {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}:
                return cls(is_modelopt=False)
        return None

    @property
    def tensors(self) -> Mapping[str, Stored]:
        data, last = ("weight", "weight_scale_2") if self.is_modelopt else ("weight_packed", "weight_global_scale")
        return {data: Stored(torch.uint8, 1, 2), "weight_scale": Stored(torch.float8_e4m3fn, 1, 16), last: ONE_FLOAT}

    def read(self, tensors: Tensors, columns: int, bias: torch.Tensor | None) -> Weight:
        data, scale, last = (tensors[suffix] for suffix in self.tensors)
        multiplier = last if self.is_modelopt else 1 / last.double()
        return Weight("nvfp4", data, scale, global_scale=multiplier.flatten(), bias=bias)
