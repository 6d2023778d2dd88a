"""E4M3 floats, with a power of two for each 32: MiniMax-M3, and the exports of ModelOpt and compressed-tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from moe_plugin.checkpoint.dialects.base import Dialect, Stored, Tensors
from moe_plugin.core.weight import Weight


@dataclass(frozen=True)
class Mxfp8(Dialect):
    title = "MXFP8"
    format = "mxfp8"

    @classmethod
    def of(cls, scheme: Mapping[str, Any]) -> Self | None:
        match scheme:
            case {"quant_method": "mxfp8"} | {"quant_method": "modelopt", "quant_algo": "MXFP8"}:
                return cls()
            case {"type": "float", "num_bits": 8, "strategy": "group", "group_size": 32}:
                return cls()
        return None

    @property
    def tensors(self) -> Mapping[str, Stored]:
        scale = Stored(torch.uint8, 1, 32, alias="weight_scale_inv")
        return {"weight": Stored(torch.float8_e4m3fn), "weight_scale": scale}

    def refusal(self, columns: int) -> str | None:
        return f"MXFP8 rows of {columns} columns have no format. Use a multiple of 32." if columns % 32 else None

    def read(self, tensors: Tensors, columns: int, bias: torch.Tensor | None) -> Weight:
        return Weight("mxfp8", tensors["weight"], tensors["weight_scale"].view(torch.uint8), bias=bias)
