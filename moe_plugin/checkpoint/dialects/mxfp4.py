"""E2M1 floats, two to a byte, with a power of two for each 32: gpt-oss, Kimi-K3 and DeepSeek-V4."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from moe_plugin.checkpoint.dialects.base import Dialect, Stored, Tensors
from moe_plugin.core.weight import Weight


@dataclass(frozen=True)
class Mxfp4(Dialect):
    title = "MXFP4"
    format = "mxfp4"
    data_name: str = "weight"
    is_under_fp8: bool = False  # the experts of an fp8 checkpoint keep its names, in other types

    @classmethod
    def of(cls, scheme: Mapping[str, Any]) -> Self | None:
        match scheme:
            case {"quant_method": "mxfp4"}:
                return cls()
            case {"quant_method": "fp8", "has_fp4_experts": True}:
                return cls(is_under_fp8=True)
            case {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}:
                return cls("weight_packed")
        return None

    @property
    def tensors(self) -> Mapping[str, Stored]:
        if self.is_under_fp8:
            scale = Stored(torch.float8_e8m0fnu, 1, 32, alias="weight_scale")
            return {"weight": Stored(torch.int8, 1, 2), "weight_scale_inv": scale}
        return {self.data_name: Stored(torch.uint8, 1, 2, alias="weight"), "weight_scale": Stored(torch.uint8, 1, 32)}

    def read(self, tensors: Tensors, columns: int, bias: torch.Tensor | None) -> Weight:
        data, scale = (tensors[suffix].view(torch.uint8) for suffix in self.tensors)
        return Weight("mxfp4", data, scale, bias=bias)
