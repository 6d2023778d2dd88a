"""Packed linear layers as a server builds and replays them, beside torch on weights in bf16."""

import functools
import gc
from collections.abc import Iterator

import torch
from torch.nn import functional

from check_gpu import workloads
from check_gpu.findings import Figure, Finding, Problem
from check_gpu.sizes import Sizes
from moe_plugin.backends.base import Options
from moe_plugin.backends.cuda.backend import CudaBackend
from moe_plugin.core import reference, samples
from moe_plugin.core.formats import FORMATS
from moe_plugin.core.weight import Weight
from moe_plugin.tools.bench.gpu import Stopwatch

AIM = 1  # times as fast as bf16, for one token
_OPTIONS = Options(dtype=torch.bfloat16)


def run(gpu: CudaBackend, sizes: Sizes) -> Iterator[Finding]:
    for format in sizes.dense_formats:
        encoding = samples.usual_encoding(FORMATS[format])
        for rows, columns in sizes.dense_shapes:
            gc.collect()  # frees the last one's VRAM
            weight = samples.random_weight(encoding, 1, rows, columns, torch.manual_seed(0))
            values = reference.dequantize(weight, 0)
            yield from _products(gpu, sizes, f"{format}, {rows} x {columns}", weight, values)
        yield from _embedding(gpu, sizes, f"{format}, rows of {columns} in RAM", weight, values)


def _products(gpu: CudaBackend, sizes: Sizes, name: str, weight: Weight, values: torch.Tensor) -> Iterator[Finding]:
    """Copies of the matrix take turns, so that no cache holds them."""
    copies = -(-sizes.dense_bytes // weight._source_bytes)
    layers = [gpu.build_linear([weight], _OPTIONS) for _ in range(copies)]
    if "torch" in layers[0].kernel:
        yield Problem(f"{name}: it has stepped down to {layers[0].kernel}, and the log says why")
    first = values.to(gpu.device, torch.bfloat16)
    matrices = [first.clone() for _ in range(copies)]
    for tokens in sizes.dense_tokens:
        case = f"{name}, batch of {tokens}"
        x = torch.randn(tokens, values.shape[1]).to(gpu.device, torch.bfloat16)
        stopwatch = Stopwatch(gpu)
        timers = {
            "packed": stopwatch.timer([functools.partial(layer, x) for layer in layers]),
            "bf16": stopwatch.timer([functools.partial(functional.linear, x, matrix) for matrix in matrices]),
        }
        seconds = workloads.medians(timers, sizes.rounds)
        yield Figure(f"{case}, reading", layers[0].nbytes / seconds["packed"] / 1e9, "GB/s")
        speed_up = seconds["bf16"] / seconds["packed"]
        yield Figure(f"{case}, beside torch in bf16", speed_up, "times as fast", at_least=AIM if tokens == 1 else None)
        yield from workloads.differences(case, layers[0](x)[:8], x[:8].cpu().double() @ values.T)


def _embedding(gpu: CudaBackend, sizes: Sizes, name: str, weight: Weight, values: torch.Tensor) -> Iterator[Finding]:
    embedding = gpu.build_linear([weight], _OPTIONS, in_ram=True)
    for tokens in (1, sizes.prompt_tokens):
        case = f"{name}, batch of {tokens}"
        ids = torch.randint(len(values), (tokens,))
        look_up = functools.partial(embedding.rows, ids.to(gpu.device), torch.bfloat16)
        stopwatch = Stopwatch(gpu)
        yield Figure(case, 1e6 * workloads.medians({case: stopwatch.timer([look_up])}, sizes.rounds)[case], "µs")
        yield from workloads.differences(case, look_up(), values[ids])
