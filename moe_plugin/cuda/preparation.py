"""All that CUDA needs before a layer's weights: checked kernels, buffers, and the rates that decide on streaming."""

import dataclasses
import functools
from typing import TYPE_CHECKING

import torch

from moe_plugin import samples
from moe_plugin.cuda import abi, rates
from moe_plugin.cuda.layer import PreparedCuda
from moe_plugin.cuda.workspace import Sizes, Workspace, shared_workspace, sizes_for
from moe_plugin.device.interface import Split, Target
from moe_plugin.device.preparation import expert_bytes, judge, kind_of
from moe_plugin.errors import PluginError
from moe_plugin.layer_definition import LayerDefinition
from moe_plugin.native import libraries
from moe_plugin.trial import Recipe, Trial

if TYPE_CHECKING:
    from moe_plugin.cuda.gpu import Gpu

_TIMED_ROUTES = 64  # to each expert

_timings: dict[object, tuple[float, float]] = {}


def prepare(gpu: "Gpu", definition: LayerDefinition, target: Target, split: Split) -> PreparedCuda:
    if gpu.is_capturing():
        raise PluginError("experts cannot be built while a CUDA graph is being captured. Build them first.")
    libraries.load(gpu.libraries(weight._encoding.codec for weight in definition.weights))
    check_kernels(gpu, Recipe.of(definition, target.precision), target, split is not Split.NONE)
    workspace = shared_workspace(gpu, sizes_for(definition, split, expert_bytes(definition, target)))
    if split is Split.NONE:
        return PreparedCuda(target, split, workspace)
    if (kind := kind_of(definition, target)) not in _timings:
        _timings[kind] = _time_copy_and_route(definition, target, workspace)
    copy_seconds, route_seconds = _timings[kind]
    return PreparedCuda(target, split, workspace, rates.break_even(copy_seconds, route_seconds), route_seconds)


@functools.cache
def check_kernels(gpu: "Gpu", recipe: Recipe, target: Target, has_host_share: bool) -> None:
    """Both paths, and with a host share also the hand-off and streaming."""
    trial, target = Trial(recipe), dataclasses.replace(target, poison=True)
    definition, split = trial.definition, Split.FIXED if has_host_share else Split.NONE
    experts, intermediate, width = definition.up._shape
    sizes = Sizes(experts, width, intermediate, abi.MAX_TOP_K)
    if has_host_share:
        sizes = dataclasses.replace(sizes, hand_off_tokens=len(trial.x), load_bytes=expert_bytes(definition, target))
    prepared = PreparedCuda(target, split, Workspace(gpu, sizes), break_even_routes=4)
    layer = prepared.build(definition, range(0, experts, 2 if has_host_share else 1))
    remedy = "point CUDACXX at another nvcc, and report it with the output of `moe-plugin selftest --device cuda`"
    judge(trial, layer, target, (len(trial.x), abi.REPRODUCIBLE_TOKENS), remedy)


def _time_copy_and_route(definition: LayerDefinition, target: Target, workspace: Workspace) -> tuple[float, float]:
    """On blank experts, so that they are known before any weight is read."""
    count = rates.timed_experts(expert_bytes(definition, target), definition.experts)
    layer = PreparedCuda(target, Split.FIXED, workspace).build(samples.blank_layer(definition, count), [])
    assert layer.host
    ids = torch.arange(count, device="cpu").expand(_TIMED_ROUTES, count)
    x = torch.ones(_TIMED_ROUTES, definition.width, dtype=torch.float32, device="cpu")
    compute = functools.partial(layer.host, x, ids, x[:, :1].expand_as(ids))
    return layer.copy_seconds(count), rates.least_seconds(compute) / (count * _TIMED_ROUTES)
