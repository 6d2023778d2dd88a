"""Builds the linear layers of the device on which an engine runs its model."""

import dataclasses
from collections.abc import Iterable, Sequence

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

    def prepare(self, previews: Iterable[Weight], is_multiplied: bool) -> None:
        """Get ready for weights like these, which are on the meta device."""

    def pinned_bytes(self, packed_bytes: int) -> int:
        """Return the RAM that an embedding will take beside a GPU."""
        return 0

    def held_bytes(self, weights: int, packed_bytes: int, is_multiplied: bool) -> int:
        """Return how much of this device's memory a layer will take. Unless it is multiplied, it is an embedding."""
        return weights * self._dtype.itemsize

    def build(self, weights: Sequence[Weight], is_multiplied: bool) -> PackedLinear:
        return ExpandedLinear(weights, self._dtype, self.device)


class DenseOnCpu(DenseDevice):
    """The CPU, on which every dense layer stays packed."""

    def __init__(self, dtype: torch.dtype, options: Options) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self._options = options

    def held_bytes(self, weights: int, packed_bytes: int, is_multiplied: bool) -> int:
        return packed_bytes

    def build(self, weights: Sequence[Weight], is_multiplied: bool) -> PackedLinear:
        return CpuLinear(weights, tier_for_linear(weights, self._options), self._options)


class DenseOnCuda(DenseDevice):
    """An NVIDIA GPU. An embedding that no head shares stays in pinned RAM, since a token reads only one of its rows."""

    def __init__(self, gpu: EngineGpu, dtype: torch.dtype, options: Options) -> None:
        super().__init__(gpu.device, dtype)
        self._gpu = gpu
        self._options = dataclasses.replace(options, dtype=dtype)
        self._expands = {True: False, False: False}  # any layer that is multiplied, and any that is not

    def prepare(self, previews: Iterable[Weight], is_multiplied: bool) -> None:
        for weight in previews:
            if not (is_multiplied and self._is_plain([weight])):
                is_packed = self._gpu.keeps_packed([weight], self._options, in_ram=not is_multiplied)
                self._expands[is_multiplied] |= not is_packed

    def pinned_bytes(self, packed_bytes: int) -> int:
        return 0 if self._expands[False] else packed_bytes

    def held_bytes(self, weights: int, packed_bytes: int, is_multiplied: bool) -> int:
        if self._expands[is_multiplied]:  # which layers have the format at fault is not known yet
            return super().held_bytes(weights, packed_bytes, is_multiplied)
        return packed_bytes if is_multiplied else self._gpu.page_table_bytes(packed_bytes)

    def build(self, weights: Sequence[Weight], is_multiplied: bool) -> PackedLinear:
        if is_multiplied and self._is_plain(weights):
            return super().build(weights, is_multiplied)
        return self._gpu.build_linear(weights, self._options, in_ram=not is_multiplied)

    def _is_plain(self, weights: Sequence[Weight]) -> bool:
        """Return whether packing would save nothing."""
        return self._dtype.itemsize == 2 and all(weight._format.name in SOURCE_FORMATS for weight in weights)


def open_device(device: torch.device, dtype: torch.dtype, engine: EngineDevice, options: Options) -> DenseDevice:
    """Return the best way to run dense layers on the engine's device."""
    if device.type == "cpu":
        return DenseOnCpu(dtype, options)
    if engine.is_batch_invariant:
        log.info("dense layers are expanded, since the last bits of our GPU kernels depend on the size of the batch")
    elif engine.is_cuda:
        try:
            gpu = registry.engine_gpu_class().open(device.index)
            loading.load(gpu.libraries(()))  # now, so that the budget knows if nothing compiles
        except BuildError as error:
            log.warning("dense layers are expanded, which takes more VRAM, since %s", error)
        else:
            assert isinstance(gpu, EngineGpu)
            return DenseOnCuda(gpu, dtype, options)
    return DenseDevice(device, dtype)
