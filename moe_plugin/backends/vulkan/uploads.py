"""Uploads on a Vulkan device. A thread makes them between the layers' calls."""

from collections.abc import Sequence
from ctypes import c_int64, c_void_p

import numpy as np

from moe_plugin.backends.gpu.layer import GpuLayer
from moe_plugin.backends.gpu.uploads import SlotChange, Uploads
from moe_plugin.backends.vulkan.native import Handle, runtime
from moe_plugin.jit.c_api import array


class VulkanUploads(Uploads):
    def __init__(self, layers: Sequence[GpuLayer], natives: Sequence[Handle]) -> None:
        super().__init__(layers)
        addresses = [native.address for native in natives]
        self._native = Handle("uploads", array(c_void_p, addresses), len(addresses), needs=natives)

    def start(self, uploads: Sequence[SlotChange], first_number: int) -> None:
        runtime().moe_vulkan_start_uploads(
            self._native, array(runtime().SlotChange, uploads), len(uploads), first_number
        )

    def last_arrived(self) -> int:
        number = c_int64()
        runtime().moe_vulkan_last_arrived(self._native, number)
        return number.value

    def _read_counts(self, counts: np.ndarray) -> None:
        runtime().moe_vulkan_read_all_counts(self._native, counts.ctypes.data, counts.shape[1])

    def _remap(self, changes: Sequence[SlotChange]) -> None:
        runtime().moe_vulkan_remap(self._native, array(runtime().SlotChange, changes), len(changes))
