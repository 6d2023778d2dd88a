"""Rounds 16-bit weights to int8 or int4, when the user asks for it."""

import dataclasses

import torch

from moe_plugin.backends.base import Options
from moe_plugin.backends.native import runtime
from moe_plugin.backends.packing.matrix import plane
from moe_plugin.core.formats import FORMATS
from moe_plugin.core.lazy_weight import LazyWeight
from moe_plugin.core.quantizing import GROUP, preview
from moe_plugin.core.weight import ExpertMatrix, Weight
from moe_plugin.host.tiers import Tier
from moe_plugin.jit.c_api import DTYPES


def quantize(weight: Weight, format_name: str, tier: Tier, options: Options) -> Weight:
    """Return the weight in that format. Each expert is rounded only when it is packed."""
    format = FORMATS[format_name]
    _, rows, columns = weight._shape
    api = runtime.on_cores(options.cores)
    pool = runtime.tier_kernels(tier), options.thread_count
    source_type = DTYPES.index(weight._format.dtypes[0])
    bits = format.row_bytes(8)

    def convert(expert: int) -> ExpertMatrix:
        source = weight._expert(expert)
        data = torch.empty(rows, format.row_bytes(columns), dtype=torch.uint8, device="cpu")
        scale = torch.empty(rows, columns // GROUP, dtype=torch.bfloat16, device="cpu")
        original = api.Plane(*plane(source.data))
        api.moe_quantize(*pool, original, source_type, rows, columns, bits, data.data_ptr(), scale.data_ptr())
        return dataclasses.replace(source, data=data, scale=scale)

    return LazyWeight(preview(weight, format_name), convert)
