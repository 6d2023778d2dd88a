"""What `moe-plugin bench --device cuda` does, for the usual formats."""

import gc
from collections.abc import Iterator

import torch

from check_gpu.findings import Figure, Finding, Problem
from check_gpu.sizes import Sizes
from moe_plugin.backends.checks.tolerance import TOLERANCE
from moe_plugin.backends.cuda.backend import CudaBackend
from moe_plugin.core.formats import FORMATS
from moe_plugin.tools.bench.gpu import GpuBench
from moe_plugin.util.errors import PluginError

AIM_PERCENT = 80  # of the copy bandwidth, while decoding


def run(gpu: CudaBackend, sizes: Sizes) -> Iterator[Finding]:
    for model, format, shape in sizes.kernels:
        name = f"{model} {format}"
        gc.collect()  # frees the last one's VRAM
        try:
            result = GpuBench(gpu, FORMATS[format], shape, "fast", None, None).run(sizes.kernel_tokens, sizes.rounds)
        except (PluginError, torch.OutOfMemoryError) as error:
            yield Problem(f"{name}: {error}")
            continue
        yield Figure(f"{name}, a copy beside it", result.copy_gb_per_s, "GB/s, read and written")
        for timing in result.timings:
            case, aim = f"{name}, batch of {timing.tokens}", AIM_PERCENT if timing.tokens == 1 else None
            yield Figure(f"{case}, a layer", timing.ms * 1e3, "µs")
            yield Figure(f"{case}, reading", 100 * timing.share_of_copy, "% of copy", at_least=aim)
            yield Figure(f"{case}, arithmetic", timing.gop_per_s / 1e3, "Top/s")
            yield Figure(f"{case}, beside torch in bf16", timing.speed_up or 0, "times as fast")
        if not result.error <= TOLERANCE["fast"]:
            yield Problem(f"{name}: an error of {result.error:.2g}, where {TOLERANCE['fast']} is allowed")
