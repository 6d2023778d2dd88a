"""The time that the checks at start take, once the kernels are compiled."""

import dataclasses
import time
from collections.abc import Iterator

import torch

from check_gpu import workloads
from check_gpu.findings import Figure, Finding, Problem
from check_gpu.sizes import Sizes
from moe_plugin.backends.cuda.backend import CudaBackend
from moe_plugin.core.formats import FORMATS
from moe_plugin.tools.bench.workload import random_layer

AIM_SECONDS = 3


def run(gpu: CudaBackend, sizes: Sizes) -> Iterator[Finding]:
    torch.zeros(1, device=gpu.device)  # an engine has its context by then
    for model, format, shape in sizes.kernels:
        definition = random_layer(FORMATS[format], dataclasses.replace(shape, experts=2), torch.manual_seed(0))
        start = time.perf_counter()
        layer = workloads.on_gpu(gpu, definition, [0], dtype=torch.bfloat16)
        seconds = time.perf_counter() - start
        yield Figure(f"{model} {format}, the checks and a layer of two experts", seconds, "s", at_most=AIM_SECONDS)
        if layer.failed_check:
            yield Problem(f"{model} {format}: {layer.failed_check}")
