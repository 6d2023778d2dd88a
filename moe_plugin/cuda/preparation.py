"""All that a GPU needs before a layer's weights: checked kernels, buffers, and the rates that decide on streaming."""

import dataclasses
import functools
import math
import timeit

import torch

from moe_plugin import samples
from moe_plugin.cuda import abi
from moe_plugin.cuda.layer import CudaLayer, Target
from moe_plugin.cuda.workspace import Sizes, Workspace, shared_workspace, sizes_for
from moe_plugin.errors import OutOfMemoryError, PluginError
from moe_plugin.layer_definition import LayerDefinition
from moe_plugin.log import format_bytes
from moe_plugin.native import libraries
from moe_plugin.trial import Recipe, Trial

_TIMED_BYTES, _MAX_TIMED_EXPERTS, _TIMED_ROUTES = 128 << 20, 16, 64  # routes to each

# By _kind, since every layer of a model would give the same.
_expert_bytes: dict[object, int] = {}
_break_even_routes: dict[object, float] = {}


@dataclasses.dataclass(frozen=True)
class Prepared:
    workspace: Workspace
    break_even_routes: float


def prepare(definition: LayerDefinition, target: Target, has_host_share: bool) -> Prepared:
    """The definition need not have data."""
    if target.gpu.is_capturing():
        raise PluginError("experts cannot be built while a CUDA graph is being captured. Build them first.")
    libraries.load(target.gpu.libraries(weight._encoding.codec for weight in definition.weights))
    check_kernels(Recipe.of(definition, target.precision), target, has_host_share)
    if not has_host_share:
        return Prepared(shared_workspace(target.gpu, sizes_for(definition, None)), math.inf)
    workspace = shared_workspace(target.gpu, sizes_for(definition, expert_bytes(definition, target)))
    if (kind := _kind(definition, target)) not in _break_even_routes:
        _break_even_routes[kind] = _measure_break_even(definition, target, workspace)
    return Prepared(workspace, _break_even_routes[kind])


def build_layer(definition: LayerDefinition, target: Target, device_experts: list[int]) -> CudaLayer:
    prepared = prepare(definition, target, has_host_share=len(device_experts) < definition.experts)
    each, free = expert_bytes(definition, target), target.gpu.free_bytes()
    if (needed := len(device_experts) * each) > free:
        raise OutOfMemoryError(
            f"{len(device_experts)} experts need {format_bytes(needed)} of {target.gpu.name}'s memory, but "
            f"{format_bytes(free)} is free. Free some, or list at most {free // each} in device_experts."
        )
    return CudaLayer(definition, target, device_experts, prepared.workspace, prepared.break_even_routes)


def _kind(definition: LayerDefinition, target: Target) -> object:
    return tuple(weight and weight._encoding for weight in definition.projections), definition.up._shape[1:], target


def expert_bytes(definition: LayerDefinition, target: Target) -> int:
    if (kind := _kind(definition, target)) not in _expert_bytes:
        _expert_bytes[kind] = target.pack(samples.blank_layer(definition), [0]).nbytes
    return _expert_bytes[kind]


@functools.cache
def check_kernels(recipe: Recipe, target: Target, has_host_share: bool) -> None:
    """Both paths, and with a host share also the hand-off and streaming."""
    trial, target = Trial(recipe), dataclasses.replace(target, poison=True)
    definition, gpu = trial.definition, target.gpu
    experts, intermediate, width = definition.up._shape
    sizes = Sizes(experts, width, intermediate, abi.MAX_TOP_K)
    if has_host_share:
        sizes = dataclasses.replace(sizes, hand_off_tokens=len(trial.x), load_bytes=expert_bytes(definition, target))
    held = range(0, experts, 2 if has_host_share else 1)
    layer = CudaLayer(definition, target, held, Workspace(gpu, sizes), break_even_routes=4)
    inputs = [tensor.to(gpu.device) for tensor in (trial.x, trial.ids, trial.weights)]
    remedy = "point CUDACXX at another nvcc, and report it with the output of `moe-plugin selftest --device cuda`"
    for tokens in (len(trial.x), abi.REPRODUCIBLE_TOKENS):
        parts = zip(*(tensor.split(tokens) for tensor in inputs), strict=True)
        trial.judge(torch.cat([layer(*part) for part in parts]).cpu(), f"sm_{gpu.architecture}", remedy)


def _measure_break_even(definition: LayerDefinition, target: Target, workspace: Workspace) -> float:
    """On blank experts, so that it is known before any weight is read."""
    count = min(max(_TIMED_BYTES // expert_bytes(definition, target), 1), _MAX_TIMED_EXPERTS, definition.experts)
    layer = CudaLayer(samples.blank_layer(definition, count), target, [], workspace)
    assert layer.host
    ids = torch.arange(count, device="cpu").expand(_TIMED_ROUTES, count)
    x = torch.ones(_TIMED_ROUTES, definition.width, dtype=torch.float32, device="cpu")
    compute = functools.partial(layer.host, x, ids, x[:, :1].expand_as(ids))
    copying, computing = (min(timeit.repeat(work, number=1, repeat=4)) for work in (layer.rehearse_copies, compute))
    # Rounded, so that one start mostly chooses as the last did.
    return 2.0 ** round(math.log2(_TIMED_ROUTES * copying / computing))
