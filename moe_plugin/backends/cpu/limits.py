"""Measures what the machine can do at best, on the pool that the kernels use."""

from ctypes import c_double

from moe_plugin.backends.base import LayerConfig
from moe_plugin.backends.cpu.experts import CpuLayer
from moe_plugin.backends.native import runtime

# Both in step with csrc/cpu/kernels/limits.h.
READ_PATTERNS = 6
PEAKS = ("fp32", "int8", "int8_with_16_bit_sums")


def read_bandwidth(layer: CpuLayer, pattern: int) -> float:
    """Return the bytes a second of one sweep over the layer's weights."""
    api = runtime.on_cores(layer.config.options.cores)
    rate = c_double()
    api.moe_measure_reading(layer.native.handle, runtime.tier_kernels(layer.config.tier), pattern, rate)
    return rate.value


def multiply_add_peak(config: LayerConfig, peak: str) -> float:
    """Return the operations a second with the tier's instructions, counting a multiply-add as two."""
    api = runtime.on_cores(config.options.cores)
    rate = c_double()
    api.moe_measure_multiplying(runtime.tier_kernels(config.tier), config.options.thread_count, PEAKS.index(peak), rate)
    return rate.value
