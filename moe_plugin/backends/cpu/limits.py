"""Measures what the machine can do at best, on the pool that the kernels use."""

from ctypes import c_double

from moe_plugin.backends.base import LayerConfig
from moe_plugin.backends.cpu.experts import CpuLayer
from moe_plugin.backends.native import libraries, runtime
from moe_plugin.jit import loading


def read_patterns() -> range:
    """Return the numbers of the patterns in which memory can be read. Which is the fastest differs between machines."""
    return range(loading.api(libraries.RUNTIME).constants["read_patterns"])


def read_bandwidth(layer: CpuLayer, pattern: int) -> float:
    """Return the bytes a second of one sweep over the layer's weights."""
    api = runtime.on_cores(layer.config.options.cores)
    rate = c_double()
    api.moe_measure_reading(layer.native.handle, runtime.tier_kernels(layer.config.tier), pattern, rate)
    return rate.value


def multiply_add_peaks(config: LayerConfig) -> dict[str, float]:
    """Return the operations a second of each kind of product on the config's tier, counting a multiply-add as two."""
    api = runtime.on_cores(config.options.cores)
    rates = {}
    for name, peak in api.peaks.items():
        rate = c_double()
        api.moe_measure_multiplying(runtime.tier_kernels(config.tier), config.options.thread_count, peak, rate)
        rates[name] = rate.value
    return rates
