"""Uploads on a CUDA device. They have a stream of their own, which goes on only while the CPU waits for the GPU."""

import functools
from collections.abc import Sequence
from ctypes import c_int64, c_void_p

import numpy as np

from moe_plugin.backends.cuda import lifetime
from moe_plugin.backends.cuda.device import CudaDevice
from moe_plugin.backends.gpu.layer import GpuLayer
from moe_plugin.backends.gpu.uploads import SlotChange, Uploads
from moe_plugin.jit.c_api import array


class CudaUploads(Uploads):
    def __init__(self, gpu: CudaDevice, layers: Sequence[GpuLayer], natives: Sequence[c_void_p]) -> None:
        super().__init__(layers)
        self._gpu = gpu
        self._runtime = gpu.runtime
        self._native = c_void_p()
        self._runtime.moe_cuda_create_uploads(array(c_void_p, natives), len(natives), self._native)
        lifetime.free_with(self, gpu, functools.partial(self._runtime.moe_cuda_destroy_uploads, self._native))

    def start(self, uploads: Sequence[SlotChange], first_number: int) -> None:
        changes = array(self._runtime.SlotChange, uploads)
        self._runtime.moe_cuda_start_uploads(self._native, changes, len(changes), first_number)

    def last_arrived(self) -> int:
        number = c_int64()
        self._runtime.moe_cuda_last_arrived(self._native, number)
        return number.value

    def _read_counts(self, counts: np.ndarray) -> None:
        self._runtime.moe_cuda_read_all_counts(self._native, counts.ctypes.data, counts.shape[1])

    def _remap(self, changes: Sequence[SlotChange]) -> None:
        native_changes = array(self._runtime.SlotChange, changes)
        self._runtime.moe_cuda_remap(self._native, native_changes, len(changes), self._gpu.stream())
