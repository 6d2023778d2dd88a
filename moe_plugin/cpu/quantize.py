"""Rounds 16-bit weights to int8 or int4, when the user asks for it."""

import dataclasses

import torch

from moe_plugin.cpu import pool
from moe_plugin.formats import FORMATS
from moe_plugin.lazy_weight import LazyWeight
from moe_plugin.machine.tiers import Tier
from moe_plugin.native import abi, libraries
from moe_plugin.weight import ExpertMatrix, Weight

GROUP = 32
SOURCE_FORMATS = ("bf16", "fp16")


def preview(weight: Weight, format_name: str) -> Weight:
    """What `quantize` would return, without data."""
    format, (experts, rows, columns) = FORMATS[format_name], weight._shape
    if weight._format.name not in SOURCE_FORMATS or columns % GROUP:
        raise ValueError(f"weight: expected bf16 or fp16 with K a multiple of {GROUP}, got {weight}")
    data = torch.empty(experts, rows, format.row_bytes(columns), dtype=format.dtypes[0], device="meta")
    scale = torch.empty(experts, rows, columns // GROUP, dtype=torch.bfloat16, device="meta")
    return Weight(format_name, data, scale, global_scale=weight._global_scale, bias=weight._bias)


def quantize(weight: Weight, format_name: str, tier: Tier, threads: int) -> Weight:
    format, (_, rows, columns) = FORMATS[format_name], weight._shape
    kernels = libraries.kernel_table(libraries.tier_library(tier))
    source_type, bits = abi.DTYPES.index(weight._format.dtypes[0]), format.row_bytes(8)

    def convert(expert: int) -> ExpertMatrix:
        source = weight._expert(expert)
        data = torch.empty(rows, format.row_bytes(columns), dtype=torch.uint8, device="cpu")
        scale = torch.empty(rows, columns // GROUP, dtype=torch.bfloat16, device="cpu")
        pool.runtime().moe_quantize(
            kernels,
            threads,
            abi.plane(source.data),
            source_type,
            rows,
            columns,
            bits,
            data.data_ptr(),
            scale.data_ptr(),
        )
        return dataclasses.replace(source, data=data, scale=scale)

    return LazyWeight(preview(weight, format_name), convert)
