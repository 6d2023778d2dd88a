"""A Vulkan device. Its layers take and give host tensors, and a call returns when its output is whole."""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_int64

import torch

from moe_plugin.device import interface
from moe_plugin.device.interface import Device, Split, Target
from moe_plugin.device.preparation import expert_bytes, judge
from moe_plugin.formats import Codec, Format
from moe_plugin.layer_definition import LayerDefinition
from moe_plugin.log import log
from moe_plugin.machine.memory import available_bytes
from moe_plugin.native import cache
from moe_plugin.native.cache import Library
from moe_plugin.trial import Recipe, Trial
from moe_plugin.vulkan import abi, adapters, libraries
from moe_plugin.vulkan.layer import PreparedVulkan
from moe_plugin.vulkan.native import Handle, runtime, shader

BUFFER_BYTES = 32 << 20  # of each of a pass's buffers. It bounds a submission's work too, for the driver's watchdog.
PATIENCE_SECONDS = 60.0  # with one submission, or thirty times as long in software


class VulkanGpu(Device):
    label = "vulkan"

    def __init__(self, adapter: adapters.Adapter) -> None:
        self.name, self.device, self.index = str(adapter), torch.device("cpu"), adapter.index
        self._is_software = adapter.kind == "software"
        instance, patience = adapters.instance(), PATIENCE_SECONDS * (30 if self._is_software else 1)
        self._handle = Handle("device", instance, adapter.index, patience, needs=instance)
        self._staging: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()
        self._checked: set[object] = set()
        if self._is_software:
            log.warning(
                "%s is the only Vulkan device. It runs on the CPU, far more slowly than the CPU's own kernels. "
                "Install the GPU's Vulkan driver, or keep the experts on the CPU.",
                adapter,
            )

    @property
    def argument(self) -> str:
        return f"vulkan:{self.index}"

    def runs(self, format: Format) -> bool:
        return libraries.has_shader(format)

    def libraries(self, codecs: Iterable[Codec]) -> Sequence[Library]:
        return libraries.needed_for(codecs)

    def free_bytes(self) -> int:
        runtime().moe_vulkan_free_bytes(self._handle, free := c_int64())
        return min(free.value, available_bytes()) if self._is_software else free.value

    def synchronize(self) -> None:
        """Every call has waited already."""

    def copier(self, size: int) -> Callable[[], object]:
        return functools.partial(runtime().moe_vulkan_copy_half, self._workspace, self._buffer(2 * size))

    def prepare(self, definition: LayerDefinition, target: Target, split: Split) -> PreparedVulkan:
        self._check_kernels(Recipe.of(definition, target.precision), target, split is not Split.NONE)
        if split is not Split.ADAPTING:
            return PreparedVulkan(target, split, self._workspace)
        size = max(interface.STAGING_BYTES, expert_bytes(definition, target))
        staging = self._staging[size] = self._staging.get(size) or self._buffer(size)
        return PreparedVulkan(target, split, self._workspace, staging, size)

    @functools.cached_property
    def _workspace(self) -> Handle:
        spec = abi.WorkspaceSpec(self._handle.address, BUFFER_BYTES, tuple(map(shader, libraries.STAGES)))
        return Handle("workspace", spec, needs=self._handle)

    def _buffer(self, size: int) -> Handle:
        return Handle("buffer", self._handle, size, needs=self._handle)

    def _check_kernels(self, recipe: Recipe, target: Target, has_host_share: bool) -> None:
        """The whole trial takes the shader for groups of routes, and its tokens one by one take the other."""
        if (key := (recipe, target.tier, has_host_share)) in self._checked:
            return
        cache.provide(self.libraries(encoding.codec for encoding in recipe.encodings if encoding))
        trial, target = Trial(recipe), dataclasses.replace(target, poison=True)
        prepared = PreparedVulkan(target, Split.FIXED if has_host_share else Split.NONE, self._workspace)
        layer = prepared.build(trial.definition, range(0, trial.definition.experts, 2 if has_host_share else 1))
        remedy = "update the driver, and report it with the output of `moe-plugin selftest --device vulkan`"
        judge(trial, layer, target, (len(trial.x), 1), remedy)
        self._checked.add(key)


_opened, _opening = functools.cache(VulkanGpu), threading.Lock()


def open_gpu(index: int | None = None) -> VulkanGpu:
    """By default, the first discrete GPU, or failing that the next best."""
    with _opening:
        return _opened(adapters.choose(index))
