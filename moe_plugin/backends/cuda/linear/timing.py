"""Times a format's linear kernels beside torch's matmul, on a matrix of random weights."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

from moe_plugin.backends.base import Options
from moe_plugin.backends.cuda import rates
from moe_plugin.backends.cuda.device import CudaDevice
from moe_plugin.backends.cuda.linear.layer import CudaLinear
from moe_plugin.core import samples
from moe_plugin.core.weight import Encoding
from moe_plugin.host.tiers import Tier

# The matrix is one part many times over. It is so large that a call outlasts the Python that starts the next.
PART_SHAPE = (1024, 4096)
PARTS = 32
BATCHES = (32, 64, 128, 256, 512)
_CALLS = 4  # between two waits for the GPU


@dataclass(frozen=True)
class LinearTiming:
    """What a format's kernels are good for, on one GPU."""

    speed_up: float  # of one token, over weights of 16 bits
    most_tokens: int  # in a batch that they multiply faster than torch does decoded slabs


def time_kernels(gpu: CudaDevice, encoding: Encoding, tier: Tier, options: Options, most_tokens: int) -> LinearTiming:
    """Return the timing of an encoding, whose kernels are known to be right for up to `most_tokens`."""
    rows, columns = PART_SHAPE
    dtype = options.dtype or torch.bfloat16
    with torch.device("cpu"):
        part = samples.random_weight(encoding, 1, rows, columns, torch.Generator().manual_seed(0))
    layer = CudaLinear(gpu, [part] * PARTS, tier, options, most_tokens)
    x = torch.ones(max(BATCHES), columns, dtype=dtype, device=gpu.device)
    plain = torch.ones(layer.outputs, columns, dtype=dtype, device=gpu.device)

    def seconds(multiply: Callable[[torch.Tensor], object], tokens: int) -> float:
        batch = x[:tokens]

        def run_and_wait() -> None:
            for _ in range(_CALLS):
                multiply(batch)
            gpu.synchronize()

        return rates.least_seconds(run_and_wait)

    def seconds_packed(tokens: int, takes_our_kernels: bool) -> float:
        layer.most_tokens = tokens if takes_our_kernels else 0
        return seconds(layer.multiply, tokens)

    speed_up = seconds(lambda batch: functional.linear(batch, plain), 1) / seconds_packed(1, True)
    best = gpu.reproducible_tokens
    for tokens in BATCHES:
        if tokens > most_tokens or seconds_packed(tokens, True) >= seconds_packed(tokens, False):
            break
        best = tokens
    return LinearTiming(speed_up, best)
