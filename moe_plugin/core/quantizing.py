"""What 16-bit weights become when the user asks for int8 or int4. The CPU back end does the rounding."""

import torch

from moe_plugin.core.formats import FORMATS
from moe_plugin.core.weight import Weight

GROUP = 32
SOURCE_FORMATS = ("bf16", "fp16")


def preview(weight: Weight, format_name: str) -> Weight:
    """Return the weight as it will be once quantized, on the meta device."""
    format = FORMATS[format_name]
    experts, rows, columns = weight._shape
    if weight._format.name not in SOURCE_FORMATS or columns % GROUP:
        raise ValueError(f"weight: expected bf16 or fp16 with K a multiple of {GROUP}, got {weight}")
    data = torch.empty(experts, rows, format.row_bytes(columns), dtype=format.dtypes[0], device="meta")
    scale = torch.empty(experts, rows, columns // GROUP, dtype=torch.bfloat16, device="meta")
    return Weight(format_name, data, scale, global_scale=weight._global_scale, bias=weight._bias)
