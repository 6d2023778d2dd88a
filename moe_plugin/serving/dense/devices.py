"""Builds the linear layers of the device on which an engine runs its model."""

import dataclasses
from collections.abc import Sequence

import torch

from moe_plugin.backends import registry
from moe_plugin.backends.base import Options
from moe_plugin.backends.cpu.linear import CpuLinear
from moe_plugin.backends.cpu.selection import tier_for_linear
from moe_plugin.backends.engine_gpu import EngineGpu
from moe_plugin.backends.gpu.expanded_linear import ExpandedLinear
from moe_plugin.backends.linear import PackedLinear
from moe_plugin.core.quantizing import SOURCE_FORMATS
from moe_plugin.core.weight import Weight
from moe_plugin.jit import loading
from moe_plugin.serving.engine_device import EngineDevice
from moe_plugin.util.errors import BuildError
from moe_plugin.util.log import log


class DenseDevice:
    """A device for which there are no kernels. Its weights are expanded, and torch multiplies them."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self._dtype = dtype

    def held_bytes(self, weights: int, packed_bytes: int, is_multiplied: bool) -> int:
        """Return how much of this device's memory a layer will take. Unless it is multiplied, it is an embedding."""
        return weights * self._dtype.itemsize

    def build(self, weights: Sequence[Weight], is_multiplied: bool) -> PackedLinear:
        return ExpandedLinear(weights, self._dtype, self.device)


class CpuDevice(DenseDevice):
    def __init__(self, dtype: torch.dtype, options: Options) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self._options = options

    def held_bytes(self, weights: int, packed_bytes: int, is_multiplied: bool) -> int:
        return packed_bytes

    def build(self, weights: Sequence[Weight], is_multiplied: bool) -> PackedLinear:
        return CpuLinear(weights, tier_for_linear(weights, self._options), self._options)


class CudaDevice(DenseDevice):
    """An NVIDIA GPU. An embedding that no head shares stays in pinned RAM, since a token reads only one of its rows."""

    def __init__(self, gpu: EngineGpu, dtype: torch.dtype, options: Options) -> None:
        super().__init__(gpu.device, dtype)
        self._gpu = gpu
        self._options = dataclasses.replace(options, dtype=dtype)

    def held_bytes(self, weights: int, packed_bytes: int, is_multiplied: bool) -> int:
        return packed_bytes if is_multiplied else self._gpu.page_table_bytes(packed_bytes)

    def build(self, weights: Sequence[Weight], is_multiplied: bool) -> PackedLinear:
        is_plain = self._dtype.itemsize == 2 and all(weight._format.name in SOURCE_FORMATS for weight in weights)
        if is_multiplied and is_plain:  # packing would save nothing
            return super().build(weights, is_multiplied)
        return self._gpu.build_linear(weights, self._options, in_ram=not is_multiplied)


def open_device(device: torch.device, dtype: torch.dtype, engine: EngineDevice, options: Options) -> DenseDevice:
    """Return the best way to run dense layers on the engine's device."""
    if device.type == "cpu":
        return CpuDevice(dtype, options)
    if engine.is_cuda:
        try:
            gpu = registry.engine_gpu_class().open(device.index)
            loading.load(gpu.libraries(()))  # now, so that the budget knows if nothing compiles
        except BuildError as error:
            log.warning("dense layers are expanded, which takes more VRAM, since %s", error)
        else:
            assert isinstance(gpu, EngineGpu)
            return CudaDevice(gpu, dtype, options)
    return DenseDevice(device, dtype)
