"""A step as a server replays it, beside the same routes on each side alone."""

import dataclasses
import time
from collections.abc import Iterator, Sequence

import torch

from check_gpu import workloads
from check_gpu.findings import Figure, Finding
from check_gpu.sizes import Sizes
from moe_plugin.backends.cuda.backend import CudaBackend
from moe_plugin.backends.cuda.experts import CudaLayer
from moe_plugin.tools.bench.gpu import Stopwatch, Timer

AIM = 1.1  # times the slower side
_SETTLING_SECONDS = 0.03  # until the hand-off's thread stops spinning, which would slow the CPU and flatter the ratio


def run(gpu: CudaBackend, sizes: Sizes) -> Iterator[Finding]:
    stack, top_k = _Stack(gpu, sizes), sizes.stacked_shape.top_k
    yield Figure("layers, in int4", sizes.layers)
    for tokens, cpu_routes in ((1, top_k // 2), (1, 1), (8, top_k // 2)):
        yield from stack.measure(tokens, cpu_routes)


class _Stack:
    def __init__(self, gpu: CudaBackend, sizes: Sizes) -> None:
        self._gpu, self._sizes, self._stopwatch, shape = gpu, sizes, Stopwatch(gpu), sizes.stacked_shape
        self._held, self._definition = shape.experts // 2, workloads.int4_layer(shape)
        self._hybrid = [workloads.on_gpu(gpu, self._definition, range(self._held)) for _ in range(sizes.layers)]
        # To these, the CPU's ids are out of range, and so inactive.
        half = workloads.int4_layer(dataclasses.replace(shape, experts=self._held))
        self._gpu_alone = [workloads.on_gpu(gpu, half, range(self._held)) for _ in range(sizes.layers)]
        self._attend = workloads.attention(gpu, sizes, sizes.attention_us)

    def _routes(self, tokens: int, cpu_routes: int) -> torch.Tensor:
        """By layer, token and slot."""
        layers, gpu_routes = self._sizes.layers, self._sizes.stacked_shape.top_k - cpu_routes
        on_gpu, on_cpu = (torch.rand(layers, tokens, self._held).topk(k).indices for k in (gpu_routes, cpu_routes))
        return torch.cat([on_gpu, on_cpu + self._held], dim=2).int()

    def measure(self, tokens: int, cpu_routes: int) -> Iterator[Finding]:
        count, ids = self._sizes.layers, self._routes(tokens, cpu_routes)
        x, weights = torch.randn(tokens, self._sizes.stacked_shape.width).bfloat16(), torch.rand(ids.shape[1:])
        its_x, its_ids, its_weights = (tensor.to(self._gpu.device) for tensor in (x, ids, weights))
        outputs: list[torch.Tensor] = []

        def step_through(layers: Sequence[CudaLayer]) -> Timer:
            def step() -> None:
                for index in range(count):
                    self._attend()
                    outputs.extend(layer(its_x, its_ids[index], its_weights) for layer in layers[index : index + 1])

            return self._stopwatch.timer([step])

        def cpu_alone() -> float:
            """Back to back and by its own clock, so with no hand-off and no wake-up."""
            time.sleep(_SETTLING_SECONDS)
            for _ in range(2):  # the first only warms up
                before = workloads.cpu_seconds(self._hybrid)
                for layer, own in zip(self._hybrid, ids - self._held, strict=True):
                    assert layer.host
                    layer.host(x, own, weights)
            return workloads.cpu_seconds(self._hybrid) - before

        gaps, gpu_alone, hybrid = step_through([]), step_through(self._gpu_alone), step_through(self._hybrid)

        def cpu_in_the_graph() -> float:
            first = self._hybrid[0]
            routes, before, _ = first.usage().cpu_routes, workloads.cpu_seconds(self._hybrid), hybrid()
            steps = (first.usage().cpu_routes - routes) / (tokens * cpu_routes)
            return (workloads.cpu_seconds(self._hybrid) - before) / steps

        timers = {"gaps": gaps, "gpu": gpu_alone, "hybrid": hybrid, "cpu in graph": cpu_in_the_graph, "cpu": cpu_alone}
        us = {key: 1e6 * seconds / count for key, seconds in workloads.medians(timers, self._sizes.rounds).items()}
        # The gaps are timed apart, so noise could take a difference below the layer's own CPU work, or below zero.
        both, gpu = max(us["hybrid"] - us["gaps"], us["cpu in graph"]), max(us["gpu"] - us["gaps"], 0)
        name = f"{tokens} x ({ids.shape[2] - cpu_routes} GPU + {cpu_routes} CPU) routes"
        yield Figure(f"{name}, the gap before a layer", us["gaps"], "µs")
        yield Figure(f"{name}, the GPU's side alone", gpu, "µs")
        yield Figure(f"{name}, the CPU's side alone", us["cpu"], "µs")
        yield Figure(f"{name}, the CPU's side in the graph", us["cpu in graph"], "µs")
        yield Figure(f"{name}, a hybrid layer", both, "µs")
        yield Figure(f"{name}, over its slower side", both / max(gpu, us["cpu"]), "times", at_most=AIM)
        # The last output to be made is that of the last layer in the hybrid graph.
        yield from workloads.errors(name, self._definition, outputs[-1], x, ids[-1], weights)
