"""What 16-bit weights become when the user asks for int8, int6 or int4. The CPU back end does the rounding."""

import torch

from moe_plugin.core.formats import FORMATS
from moe_plugin.core.weight import Weight

GROUP = 32
SOURCE_FORMATS = ("bf16", "fp16")
# The format of each target. Each takes the target's bits a weight, and 16 more for a group's scale.
TARGETS = {"int8": FORMATS["int8"], "int6": FORMATS["q6_0"], "int4": FORMATS["iq4_nl"]}


def preview(weight: Weight, target: str) -> Weight:
    """Return the weight as it will be once quantized, on the meta device."""
    format = TARGETS[target]
    experts, rows, columns = weight._shape
    if weight._format.name not in SOURCE_FORMATS or columns % GROUP:
        raise ValueError(f"weight: expected bf16 or fp16 with K a multiple of {GROUP}, got {weight}")
    data = torch.empty(experts, rows, format.row_bytes(columns), dtype=format.dtypes[0], device="meta")
    scale = torch.empty(experts, rows, columns // GROUP, dtype=torch.bfloat16, device="meta") if format.scales else None
    return Weight(format.name, data, scale, global_scale=weight._global_scale, bias=weight._bias)
