"""What the benchmarks share."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch

from check_gpu.findings import Problem
from moe_plugin import reference
from moe_plugin.bench import Shape, random_layer
from moe_plugin.cuda.gpu import Gpu
from moe_plugin.cuda.layer import CudaLayer
from moe_plugin.experts import Experts
from moe_plugin.formats import FORMATS
from moe_plugin.layer_definition import LayerDefinition
from moe_plugin.trial import TOLERANCE


def int4_layer(shape: Shape) -> LayerDefinition:
    """It seeds torch's own generator, so that the inputs that follow are the same in every run too."""
    return random_layer(FORMATS["int4"], shape, torch.manual_seed(0))


def on_gpu(gpu: Gpu, definition: LayerDefinition, held: Sequence[int] | None) -> CudaLayer:
    gate, up, down = definition.gate, definition.up, definition.down
    return cast(CudaLayer, Experts(gate=gate, up=up, down=down, device=gpu.argument, device_experts=held)._layer)


def cpu_seconds(layers: Sequence[CudaLayer]) -> float:
    """That the CPU's shares have taken so far, by their own clock."""
    return sum(layer.host.work().nanoseconds for layer in layers if layer.host) / 1e9


def medians(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The timers take turns, since machines drift."""
    table = [[timer() for timer in timers.values()] for _ in range(rounds)]
    return dict(zip(timers, map(statistics.median, zip(*table, strict=True)), strict=True))


def errors(name: str, definition: LayerDefinition, out: torch.Tensor, *batch: torch.Tensor) -> list[Problem]:
    """A wrong answer may well be a fast one. Only the first tokens are checked, since float64 is slow."""
    actual, *inputs = (tensor[:8].cpu() for tensor in (out, *batch))
    error, allowed = reference.relative_error(actual, reference.forward(definition, *inputs)), TOLERANCE["fast"]
    return [] if error <= allowed else [Problem(f"{name}: an error of {error:.2g}, where {allowed} is allowed")]
