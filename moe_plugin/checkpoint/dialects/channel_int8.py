"""compressed-tensors' W8A8: signed bytes, with a scale for each row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from moe_plugin.checkpoint.dialects.base import ALL, Dialect, Stored, Tensors
from moe_plugin.core.weight import Weight


@dataclass(frozen=True)
class ChannelInt8(Dialect):
    title = "compressed-tensors int8"
    format = "int8"

    @classmethod
    def of(cls, scheme: Mapping[str, Any]) -> Self | None:
        match scheme:
            case {"type": "int", "num_bits": 8, "strategy": "channel", "symmetric": True}:
                return None if scheme["format"] == "pack-quantized" else cls()
        return None

    @property
    def tensors(self) -> Mapping[str, Stored]:
        return {"weight": Stored(torch.int8), "weight_scale": Stored(torch.bfloat16, 1, ALL)}

    def refusal(self, columns: int) -> str | None:
        return f"int8 rows of {columns} columns have no format. Use a multiple of 16." if columns % 16 else None

    def read(self, tensors: Tensors, columns: int, bias: torch.Tensor | None) -> Weight:
        return Weight("int8", tensors["weight"], tensors["weight_scale"], block=(1, columns), bias=bias)
