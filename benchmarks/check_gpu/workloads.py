"""What the benchmarks share."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch

from check_gpu.findings import Problem
from check_gpu.sizes import Sizes
from moe_plugin.backends.base import Options
from moe_plugin.backends.building import build_layer
from moe_plugin.backends.checks.tolerance import TOLERANCE
from moe_plugin.backends.cuda.backend import CudaBackend
from moe_plugin.backends.cuda.experts import CudaLayer
from moe_plugin.core import reference
from moe_plugin.core.formats import FORMATS
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.tools.bench.gpu import Stopwatch
from moe_plugin.tools.bench.workload import Shape, random_layer


def int4_layer(shape: Shape) -> LayerDefinition:
    """It seeds torch's own generator, so that the inputs that follow are the same in every run too."""
    return random_layer(FORMATS["int4"], shape, torch.manual_seed(0))


def on_gpu(
    gpu: CudaBackend, definition: LayerDefinition, held: Sequence[int], tokens: int = 16, **options: Any
) -> CudaLayer:
    """Its buffers are for batches of that many tokens."""
    return cast(CudaLayer, build_layer(gpu, definition, Options(batch_tokens=tokens, **options), held))


def batch_on(
    gpu: CudaBackend, width: int, ids: torch.Tensor, weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return random inputs in bf16 with those routes, on the GPU."""
    x = torch.randn(len(ids), width).bfloat16()
    return x.to(gpu.device), ids.to(gpu.device), weights.to(gpu.device)


def attention(gpu: CudaBackend, sizes: Sizes, microseconds: float) -> Callable[[], object]:
    """One kernel that is bound by memory, as attention is, and sized to last as long."""
    used = values = torch.zeros(sizes.most_attention_bytes // 4, device=gpu.device)
    for _ in range(2):
        seconds = Stopwatch(gpu).timer([used.neg_] * 4)()
        used = values[: max(int(len(used) * microseconds / 1e6 / seconds), 1024)]
    return used.neg_


def cpu_seconds(layers: Sequence[CudaLayer]) -> float:
    """That the CPU's shares have taken so far, by their own clock."""
    return sum(layer.usage().cpu_nanoseconds for layer in layers) / 1e9


def medians(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The timers take turns, since machines drift."""
    table = [[timer() for timer in timers.values()] for _ in range(rounds)]
    return dict(zip(timers, map(statistics.median, zip(*table, strict=True)), strict=True))


def errors(name: str, definition: LayerDefinition, out: torch.Tensor, *batch: torch.Tensor) -> list[Problem]:
    """A wrong answer may well be a fast one. Only the first tokens are checked, since float64 is slow."""
    actual, *inputs = (tensor[:8].cpu() for tensor in (out, *batch))
    return differences(name, actual, reference.forward(definition, *inputs))


def differences(name: str, actual: torch.Tensor, expected: torch.Tensor) -> list[Problem]:
    """Return a problem if the output is not within the tolerance of float64's."""
    error = reference.relative_error(actual.cpu(), expected)
    allowed = TOLERANCE["fast"]
    return [] if error <= allowed else [Problem(f"{name}: an error of {error:.2g}, where {allowed} is allowed")]
