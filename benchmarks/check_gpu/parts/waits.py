"""Whether this GPU evaluates a stream's waits early, and that the hand-off is right on it."""

from collections.abc import Iterator
from ctypes import c_bool

import torch

from check_gpu import workloads
from check_gpu.findings import Figure, Finding
from check_gpu.sizes import Sizes
from moe_plugin.backends.cuda.backend import CudaBackend
from moe_plugin.core import samples

_TRIES = 10


def run(gpu: CudaBackend, sizes: Sizes) -> Iterator[Finding]:
    for name, in_graph in (("outside a graph", False), ("in a graph", True)):
        early = sum(_wait_passes_early(gpu, in_graph) for _ in range(_TRIES))
        yield Figure(f"waits that were evaluated before an earlier kernel had run, {name}", early, f"of {_TRIES}")
    for held in (0, sizes.stacked_shape.experts // 2):
        yield from _errors_behind_long_kernels(gpu, sizes, held)


def _wait_passes_early(gpu: CudaBackend, in_graph: bool) -> bool:
    passes_early = c_bool()
    gpu.runtime.moe_cuda_probe_early_wait(gpu.index, in_graph, passes_early)
    return passes_early.value


def _errors_behind_long_kernels(gpu: CudaBackend, sizes: Sizes, held: int) -> Iterator[Finding]:
    """Replay a layer on one batch after another. An early wait would add the CPU's share of the batch before."""
    shape = sizes.stacked_shape
    definition = workloads.int4_layer(shape)
    layer = workloads.on_gpu(gpu, definition, range(held))
    attend = workloads.attention(gpu, sizes, sizes.attention_us)
    batches = []
    for _ in range(4):
        routes = samples.random_routes(4, shape.experts, shape.top_k, torch.default_generator)
        batches.append(workloads.batch_on(gpu, shape.width, *routes))
    outputs = []

    def step() -> None:
        for batch in batches:
            attend()
            outputs.append(layer(*batch))

    replay = gpu.capture(step)
    for _ in range(_TRIES):
        replay()
    gpu.synchronize()
    for out, batch in zip(outputs, batches, strict=True):
        yield from workloads.errors(f"with {held} experts on the GPU", definition, out, *batch)
