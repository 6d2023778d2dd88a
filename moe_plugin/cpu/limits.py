"""Measures what the machine can do at best, on the pool that the kernels use."""

from ctypes import c_double

from moe_plugin.cpu import pool
from moe_plugin.cpu.layer import CpuLayer
from moe_plugin.machine.tiers import Tier
from moe_plugin.native import libraries

# Both in step with csrc/cpu/kernels/limits.h.
READ_PATTERNS = 6
PEAKS = ("fp32", "int8", "int8_with_16_bit_sums")


def read_bandwidth(layer: CpuLayer, tier: Tier, pattern: int) -> float:
    """Bytes a second in one sweep over the layer's weights."""
    rate, kernels = c_double(), libraries.kernel_table(libraries.tier_library(tier))
    pool.runtime().moe_measure_reading(layer.handle, kernels, pattern, rate)
    return rate.value


def multiply_add_peak(tier: Tier, threads: int, peak: str) -> float:
    """Operations a second with the tier's instructions, counting a multiply-add as two."""
    rate, kernels = c_double(), libraries.kernel_table(libraries.tier_library(tier))
    pool.runtime().moe_measure_multiplying(kernels, threads, PEAKS.index(peak), rate)
    return rate.value
