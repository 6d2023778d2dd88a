"""E2M1 floats, two to a byte, with an fp8 scale for each 16 and one more for the matrix."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from moe_plugin.checkpoint.dialects.base import ONE_FLOAT, Dialect, Stored, Tensors
from moe_plugin.core.weight import Weight


@dataclass(frozen=True)
class Nvfp4(Dialect):
    title = "NVFP4"
    format = "nvfp4"
    is_modelopt: bool  # whose global scale multiplies, where that of compressed-tensors divides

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
        codes = Stored(torch.uint8, 1, 2)
        scale = Stored(torch.float8_e4m3fn, 1, 16)
        if self.is_modelopt:
            return {"weight": codes, "weight_scale": scale, "weight_scale_2": ONE_FLOAT}
        return {"weight_packed": codes, "weight_scale": scale, "weight_global_scale": ONE_FLOAT}

    def read(self, tensors: Tensors, columns: int, bias: torch.Tensor | None) -> Weight:
        data, scale, global_scale = (tensors[suffix] for suffix in self.tensors)
        multiplier = global_scale if self.is_modelopt else 1 / global_scale.double()
        return Weight("nvfp4", data, scale, global_scale=multiplier.flatten(), bias=bias)
