"""Rounds 16-bit weights to int8 or int4, when the user asks for it."""

import torch

from moe_plugin.cpu import pool
from moe_plugin.formats import FORMATS
from moe_plugin.machine.tiers import Tier
from moe_plugin.native import abi, libraries
from moe_plugin.weight import Encoding, Weight

GROUP = 32
SOURCE_FORMATS = ("bf16", "fp16")


def quantized_encoding(format_name: str, has_bias: bool) -> Encoding:
    return Encoding(FORMATS[format_name], (1, GROUP), torch.bfloat16, has_bias=has_bias)


def quantize(weight: Weight, format_name: str, tier: Tier, threads: int) -> Weight:
    format, (experts, rows, columns) = FORMATS[format_name], weight._shape
    if weight._format.name not in SOURCE_FORMATS or columns % GROUP:
        raise ValueError(f"weight: expected bf16 or fp16 with K a multiple of {GROUP}, got {weight}")
    data = torch.empty(experts, rows, format.row_bytes(columns), dtype=format.dtypes[0], device="cpu")
    scale = torch.empty(experts, rows, columns // GROUP, dtype=torch.bfloat16, device="cpu")
    kernels = libraries.kernel_table(libraries.tier_library(tier))
    source_type, bits = abi.DTYPES.index(weight._format.dtypes[0]), format.row_bytes(8)
    for expert in range(experts):
        source = weight._expert(expert).data
        outputs = (data[expert].data_ptr(), scale[expert].data_ptr())
        pool.runtime().moe_quantize(kernels, threads, abi.plane(source), source_type, rows, columns, bits, *outputs)
    return Weight(format_name, data, scale, global_scale=weight._global_scale, bias=weight._bias)
