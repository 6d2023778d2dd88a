"""A graph of layers that only send a token to the CPU and fetch its answer, in each of the two ways."""

import functools
import gc
from collections.abc import Iterator

import torch

from check_gpu import workloads
from check_gpu.findings import Figure, Finding, Problem
from check_gpu.sizes import Sizes
from moe_plugin.backends.cuda.backend import CudaBackend
from moe_plugin.experts import Experts
from moe_plugin.tools.bench.gpu import Stopwatch, without_the_cpus_work
from moe_plugin.tools.bench.workload import Shape

AIM_US = 25


def run(gpu: CudaBackend, sizes: Sizes) -> Iterator[Finding]:
    for way in ("auto", "host-functions"):
        for width in sizes.hand_off_widths:
            yield from _measure(gpu, sizes, width, way)
            gc.collect()  # frees its buffers


def _measure(gpu: CudaBackend, sizes: Sizes, width: int, way: str) -> Iterator[Finding]:
    definition = workloads.int4_layer(Shape(experts=1, top_k=1, width=width, intermediate=32))
    layer, stopwatch = workloads.on_gpu(gpu, definition, [], hand_off=way), Stopwatch(gpu)
    is_default = way == "auto"
    x, weights = torch.randn(1, width).bfloat16().to(gpu.device), torch.ones(1, 1, device=gpu.device)
    routed, unrouted = (torch.full((1, 1), expert, dtype=torch.int32, device=gpu.device) for expert in (0, -1))
    full, empty = (
        stopwatch.timer([functools.partial(layer, x, ids, weights)] * sizes.layers) for ids in (routed, unrouted)
    )
    round_trip = functools.partial(without_the_cpus_work, layer, full)
    seconds = workloads.medians({"full": round_trip, "empty": empty}, sizes.rounds)
    way = "host functions" if layer.uses_host_functions else "memory operations"
    name = f"{way}{' (the default)' * is_default}, width {width}"
    yield Figure(f"{name}, a token each way", seconds["full"] * 1e6, "µs", at_most=AIM_US if is_default else None)
    yield Figure(f"{name}, no route", seconds["empty"] * 1e6, "µs")
    # Not against float64, since the rounding error of so small an expert scatters widely.
    on_cpu = Experts(gate=definition.gate, up=definition.up, down=definition.down)
    if not torch.equal(layer(x, routed, weights), on_cpu(x, routed, weights)):
        yield Problem(f"{name}: the answer differs from the CPU's own")
