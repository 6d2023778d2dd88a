"""Gives a CUDA device's memory back while a server sleeps, and restores it at the same addresses."""

from collections.abc import Sequence
from ctypes import c_int32, c_int64, c_void_p

from moe_plugin.backends.cuda.device import CudaDevice
from moe_plugin.backends.cuda.experts import CudaLayer
from moe_plugin.host.memory import require_memory
from moe_plugin.jit.c_api import array


def release(gpu: CudaDevice, layers: Sequence[CudaLayer]) -> int:
    """Give the device's memory back, and return how many bytes that was.

    Experts that the CPU has too are not copied. The others, and the buffers, are saved in RAM.
    """
    refilled = array(c_void_p, [layer._native for layer in layers if layer.adapts])
    saved_bytes = c_int64()
    gpu.runtime.moe_cuda_bytes_to_save(gpu.index, refilled, len(refilled), saved_bytes)
    require_memory(saved_bytes.value, "the GPU's experts and buffers", "use --moe-store with --moe-placement hybrid")
    released_bytes = c_int64()
    gpu.runtime.moe_cuda_release_memory(gpu.index, refilled, len(refilled), released_bytes)
    return released_bytes.value


def restore(gpu: CudaDevice, layers: Sequence[CudaLayer]) -> None:
    """Take the memory again, and copy back the experts and buffers that were in it."""
    gpu.runtime.moe_cuda_restore_memory(gpu.index)
    for layer in layers:
        if layer.adapts:
            gpu.runtime.moe_cuda_refill(layer._native, array(c_int32, layer.device_experts))
