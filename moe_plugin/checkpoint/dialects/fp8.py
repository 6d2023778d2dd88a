"""E4M3 floats, with a scale for each block, for each row or for the whole matrix."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from moe_plugin.checkpoint.dialects.base import ALL, Dialect, Stored, Tensors
from moe_plugin.core.weight import Weight
from moe_plugin.util.rounding import ceil_div


@dataclass(frozen=True)
class Fp8(Dialect):
    title = "fp8"
    format = "fp8"
    block: tuple[int, int] = (ALL, ALL)
    scale_name: str = "weight_scale"  # weight_scale_inv multiplies too, despite its name
    scale_alias: str | None = field(default=None, repr=False)  # it changes no byte, so a store is not told of it

    @classmethod
    def of(cls, scheme: Mapping[str, Any]) -> Self | None:
        match scheme:
            case {"weight_scale_semantics": _}:
                return None
            case {"quant_method": "fp8", "has_fp4_experts": False}:
                block = scheme.get("weight_block_size")
                return cls((block[0], block[1]), "weight_scale_inv") if block else cls()
            case {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO" | "FP8_BLOCK_SCALES"}:
                return cls((scheme.get("group_size") or 128,) * 2, "weight_scale_inv", "weight_scale")
            case {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [rows, columns]}:
                return cls((rows, columns))
            case {"type": "float", "num_bits": 8, "strategy": "channel"}:
                return cls((1, ALL))
            case {"type": "float", "num_bits": 8, "strategy": "tensor"} | {
                "quant_method": "modelopt",
                "quant_algo": "FP8",
            }:
                return cls()
        return None

    @property
    def tensors(self) -> Mapping[str, Stored]:
        scale = Stored(torch.float32, *self.block, alias=self.scale_alias)
        return {"weight": Stored(torch.float8_e4m3fn), self.scale_name: scale}

    def for_share(self, rows: int, columns: int) -> Self:
        """Return a dialect with smaller blocks, which repeat their scale, if the share would cut a block."""
        height, width = self.block
        if height <= 1 or rows % math.lcm(height, width) == 0:
            return self
        side = math.gcd(height, width, rows, columns)
        return replace(self, block=(side, side)) if side % 32 == 0 else self

    def refusal(self, columns: int) -> str | None:
        height, width = self.block
        if (height > 1 and height % 16) or width % 32:
            return f"fp8 blocks of {height} x {width} have no format. Use a checkpoint with multiples of 16 x 32."
        return None

    def packed_bytes(self, rows: int, columns: int) -> int:
        """Return the packed size. A block of several rows has its scale in 16 bytes of each tile of 16 rows."""
        height, width = self.block
        blocks_in_a_row = ceil_div(columns, width or columns)
        scale_bytes = 4 if height == 1 else 1  # for each row and block
        return rows * (columns + scale_bytes * blocks_in_a_row)

    def read(self, tensors: Tensors, columns: int, bias: torch.Tensor | None) -> Weight:
        data = tensors["weight"]
        scale = tensors[self.scale_name]
        if scale.dim() != 3:
            scale = scale.reshape(-1, 1, 1)
        height, width = self.block
        return Weight("fp8", data, scale, block=(height or data.shape[1], width or columns), bias=bias)


@dataclass(frozen=True)
class DividedFp8(Fp8):
    """GPTQModel's fp8, whose `weight_scale_inv` does divide."""

    title = "GPTQModel fp8"
    scales_divide = True

    @classmethod
    def of(cls, scheme: Mapping[str, Any]) -> Self | None:
        match scheme:
            case {"quant_method": "fp8", "weight_scale_semantics": "inverse", "format": "float8_e4m3fn"}:
                blocks = {"tensor": (ALL, ALL), "row": (1, ALL)}
                rows, columns = scheme.get("weight_block_size") or blocks[scheme["weight_scale_method"]]
                return cls((rows, columns), "weight_scale_inv")
        return None

    def read(self, tensors: Tensors, columns: int, bias: torch.Tensor | None) -> Weight:
        return super().read({**tensors, self.scale_name: 1 / tensors[self.scale_name].float()}, columns, bias)
