"""The plugin's own buffers, as csrc/cuda/runtime/workspace.cpp will allocate them."""

import torch

from moe_plugin.activation import Activation
from moe_plugin.cuda import workspace
from moe_plugin.device.interface import Split
from moe_plugin.layer_definition import LayerDefinition
from moe_plugin.planning.engine_needs import Workload
from moe_plugin.weight import Weight

_PASS_TOP_K, _HAND_OFF_TOP_K = 8, 32


def device_bytes(work: Workload, split: Split, expert_bytes: int) -> int:
    width, intermediate = work.model.expert_width, max(work.model.config.expert_intermediate // work.ranks, 1)
    up, down = (
        Weight("bf16", torch.empty(1, *shape, dtype=torch.bfloat16, device="meta"))
        for shape in ((intermediate, width), (width, intermediate))
    )
    sizes = workspace.sizes_for(LayerDefinition(None, up, down, Activation("relu2")), split, expert_bytes)
    scratch = 4 * sizes.pass_routes * (width // _PASS_TOP_K + intermediate + max(width, intermediate) + 1)
    if split is Split.NONE:
        return scratch
    return scratch + 4 * work.batch_tokens * (width + _HAND_OFF_TOP_K) + 2 * sizes.load_bytes + sizes.staging_bytes


def pinned_bytes(work: Workload) -> int:
    return 8 * work.batch_tokens * (work.model.expert_width + _HAND_OFF_TOP_K) + workspace.RING_BYTES
