"""Rounds 16-bit weights to int8, int6 or int4, when the user asks for it."""

import dataclasses

import numpy as np
import torch

from moe_plugin.backends.base import Options
from moe_plugin.backends.native import runtime
from moe_plugin.backends.packing.matrix import plane
from moe_plugin.core.lazy_weight import LazyWeight
from moe_plugin.core.quantizing import GROUP, TARGETS, preview
from moe_plugin.core.weight import SourceMatrix, Weight
from moe_plugin.host.tiers import Tier


def quantize(weight: Weight, target: str, tier: Tier, options: Options) -> Weight:
    """Return the weight in that target's format. Each expert is rounded only when it is packed."""
    _, rows, columns = weight._shape
    api = runtime.on_cores(options.cores)
    pool = runtime.tier_kernels(tier), options.thread_count
    source_type = api.dtypes[weight._format.dtypes[0]]
    bits = int(target.removeprefix("int"))

    def convert(expert: int) -> SourceMatrix:
        source = weight._expert(expert)
        codes = torch.empty(rows, columns * bits // 8, dtype=torch.uint8, device="cpu")
        scales = torch.empty(rows, columns // GROUP, dtype=torch.int16, device="cpu")
        original = api.Plane(*plane(source.data))
        api.moe_quantize(*pool, original, source_type, rows, columns, bits, codes.data_ptr(), scales.data_ptr())
        if TARGETS[target].scales:
            return dataclasses.replace(source, data=codes, scale=scales.view(torch.bfloat16))
        return dataclasses.replace(source, data=_as_blocks(scales.numpy(), codes.numpy()))

    return LazyWeight(preview(weight, target), convert)


def _as_blocks(scales: np.ndarray, codes: np.ndarray) -> torch.Tensor:
    """Return rows of GGUF's blocks, each a group's scale and then its codes."""
    group_of_codes = np.dtype((np.void, codes.size // scales.size))
    blocks = np.empty(scales.shape, [("scale", scales.dtype), ("codes", group_of_codes)])
    blocks["scale"] = scales
    blocks["codes"] = codes.view(group_of_codes)
    return torch.from_numpy(blocks.view(np.uint8))
