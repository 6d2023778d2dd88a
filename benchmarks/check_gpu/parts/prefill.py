"""The pipelined kernel, beside the plain one, the tensor cores' peak and vLLM's own kernel."""

import functools
import gc
import importlib
import importlib.util
from collections.abc import Callable, Iterator

import torch

from check_gpu import workloads
from check_gpu.findings import Figure, Finding
from check_gpu.sizes import Sizes
from moe_plugin.backends.cuda.backend import CudaBackend
from moe_plugin.core import reference
from moe_plugin.core.formats import FORMATS
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.tools.bench.gpu import Stopwatch
from moe_plugin.tools.bench.workload import Shape, random_layer

AIM_PERCENT = 60  # of the peak


def run(gpu: CudaBackend, sizes: Sizes) -> Iterator[Finding]:
    has_vllm = gpu.device.type == "cuda" and importlib.util.find_spec("vllm") is not None
    yield Figure("vLLM's kernel", "in bf16" if has_vllm else "not timed: use the Python of vLLM's environment")
    for model, format, shape in sizes.kernels:
        gc.collect()  # frees the last one's VRAM
        yield from _measure(gpu, sizes, f"{model} {format}", format, shape, has_vllm)


def _measure(gpu: CudaBackend, sizes: Sizes, name: str, format: str, shape: Shape, has_vllm: bool) -> Iterator[Finding]:
    definition, tokens = random_layer(FORMATS[format], shape, torch.manual_seed(0)), sizes.prompt_tokens
    weights, ids = torch.rand(tokens, shape.experts).topk(shape.top_k)
    batch = workloads.batch_on(gpu, shape.width, ids.int(), weights)
    calls: dict[str, Callable[[], object]] = {}
    for kernel in ("pipelined", "plain"):
        layer = workloads.on_gpu(gpu, definition, range(shape.experts), tokens, prefill_kernel=kernel)
        calls[kernel] = functools.partial(layer, *batch)
        yield from workloads.errors(f"{name}, {kernel}", definition, layer(*batch), *batch)
    calls["peak"] = _dense_product(gpu, sizes.peak_size, FORMATS[format].multiplies_floats)
    if has_vllm:
        calls["vLLM"] = _in_vllm(definition, shape, *batch)
    stopwatch = Stopwatch(gpu, uses_graphs=False)
    seconds = workloads.medians({key: stopwatch.timer([call]) for key, call in calls.items()}, sizes.rounds)
    rate = 6 * ids.numel() * shape.width * shape.intermediate / seconds["pipelined"]
    peak = 2 * sizes.peak_size**3 / seconds["peak"]
    yield Figure(f"{name}, arithmetic", rate / 1e12, "Top/s")
    yield Figure(f"{name}, of a dense product's", 100 * rate / peak, "%", at_least=AIM_PERCENT)
    for other in sorted(seconds.keys() & {"plain", "vLLM"}):
        yield Figure(f"{name}, beside {other}", seconds[other] / seconds["pipelined"], "times as fast", at_least=1)


def _dense_product(gpu: CudaBackend, size: int, in_floats: bool) -> Callable[[], object]:
    """cuBLAS stands for the peak, in the type that the format is multiplied in."""
    square = torch.randint(-8, 8, (size, size), device=gpu.device).to(torch.bfloat16 if in_floats else torch.int8)
    return functools.partial(torch.mm if in_floats else torch._int_mm, square, square.T)


def _in_vllm(
    definition: LayerDefinition, shape: Shape, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> Callable[[], object]:
    module = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")
    gate, up, down = (reference.dequantize(weight, 0).bfloat16().to(x.device) for weight in definition.weights)
    first, second = (each.repeat(shape.experts, 1, 1) for each in (torch.cat([gate, up]), down))
    return functools.partial(module.fused_experts, x, first, second, weights, ids)
