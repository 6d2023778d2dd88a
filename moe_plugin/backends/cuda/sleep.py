"""Gives a CUDA device's memory back while a server sleeps, and restores it at the same addresses."""

from collections.abc import Sequence
from ctypes import c_int32, c_int64, c_void_p

from moe_plugin.backends.cuda.device import CudaDevice
from moe_plugin.backends.cuda.experts import CudaLayer
from moe_plugin.backends.gpu.uploads import native_array
from moe_plugin.host.memory import require_memory


def release(gpu: CudaDevice, layers: Sequence[CudaLayer]) -> int:
    """Returns the bytes. Experts that the CPU has too are not copied; the others and the buffers wait in RAM."""
    refilled = native_array(c_void_p, [layer._native for layer in layers if layer.adapts])
    gpu.runtime.moe_cuda_bytes_to_save(gpu.index, *refilled, size := c_int64())
    require_memory(size.value, "the GPU's experts and buffers", "use --moe-store with --moe-placement hybrid")
    gpu.runtime.moe_cuda_release_memory(gpu.index, *refilled, size)
    return size.value


def restore(gpu: CudaDevice, layers: Sequence[CudaLayer]) -> None:
    gpu.runtime.moe_cuda_restore_memory(gpu.index)
    for layer in layers:
        if layer.adapts:
            gpu.runtime.moe_cuda_refill(layer._native, native_array(c_int32, layer.device_experts)[0])
