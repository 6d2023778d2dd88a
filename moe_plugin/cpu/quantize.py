"""Rounds 16-bit weights to int8 or int4, when the user asks for it."""

import torch

from moe_plugin.cpu import pool
from moe_plugin.formats import FORMATS
from moe_plugin.machine.tiers import Tier
from moe_plugin.native import abi, libraries
from moe_plugin.weight import Weight

GROUP = 32
SOURCE_FORMATS = ("bf16", "fp16")


def _allocate(weight: Weight, format_name: str, device: str) -> Weight:
    format, (experts, rows, columns) = FORMATS[format_name], weight._shape
    if weight._format.name not in SOURCE_FORMATS or columns % GROUP:
        raise ValueError(f"weight: expected bf16 or fp16 with K a multiple of {GROUP}, got {weight}")
    data = torch.empty(experts, rows, format.row_bytes(columns), dtype=format.dtypes[0], device=device)
    scale = torch.empty(experts, rows, columns // GROUP, dtype=torch.bfloat16, device=device)
    return Weight(format_name, data, scale, global_scale=weight._global_scale, bias=weight._bias)


def preview(weight: Weight, format_name: str) -> Weight:
    """What `quantize` would return, without data."""
    return _allocate(weight, format_name, "meta")


def quantize(weight: Weight, format_name: str, tier: Tier, threads: int) -> Weight:
    result, (_, rows, columns) = _allocate(weight, format_name, "cpu"), weight._shape
    kernels = libraries.kernel_table(libraries.tier_library(tier))
    source_type, bits = abi.DTYPES.index(weight._format.dtypes[0]), result._format.row_bytes(8)
    for expert, (data, scale) in enumerate(zip(result._data, result._scale or (), strict=True)):
        source = weight._expert(expert).data
        pool.runtime().moe_quantize(
            kernels, threads, abi.plane(source), source_type, rows, columns, bits, data.data_ptr(), scale.data_ptr()
        )
    return result
