"""A Vulkan device as a back end."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from ctypes import c_int64

from moe_plugin.backends.base import Backend, LayerConfig, Split
from moe_plugin.backends.checks.experts import ExpertsChoice
from moe_plugin.backends.gpu import check as gpu_check
from moe_plugin.backends.vulkan import devices, libraries
from moe_plugin.backends.vulkan.experts import VulkanBuilder
from moe_plugin.backends.vulkan.native import Handle, runtime, shader
from moe_plugin.core.formats import Codec
from moe_plugin.host.memory import available_bytes
from moe_plugin.jit import cache
from moe_plugin.jit.cache import Library
from moe_plugin.util.errors import PluginError
from moe_plugin.util.findings import Finding
from moe_plugin.util.log import log

BUFFER_BYTES = 32 << 20  # of each of a pass's buffers. It bounds a submission's work too, for the driver's watchdog.
PATIENCE_SECONDS = 60.0  # with one submission, or thirty times as long in software
_REMEDY = "update the driver, and report it with the output of `moe-plugin selftest --device vulkan`"


class VulkanBackend(Backend):
    """One Vulkan device. Its layers take and give host tensors, and a call returns when its output is whole."""

    title = "Vulkan"
    label = "vulkan"
    runs = staticmethod(libraries.has_shader)
    recodes = False

    def __init__(self, physical: devices.PhysicalDevice) -> None:
        self.name = str(physical)
        self.argument = f"vulkan:{physical.index}"
        self._is_software = physical.kind == "software"
        instance = devices.instance()
        patience = 30 * PATIENCE_SECONDS if self._is_software else PATIENCE_SECONDS
        self._handle = Handle("device", instance, physical.index, patience, needs=instance)
        self._checked: set[object] = set()
        if self._is_software:
            log.warning(
                "%s is the only Vulkan device. It runs on the CPU, far more slowly than the CPU's own kernels. "
                "Install the GPU's Vulkan driver, or keep the experts on the CPU.",
                physical,
            )

    @staticmethod
    def open(index: int | None = None) -> "VulkanBackend":
        """Return the back end of that device, or without an index that of the first discrete GPU or the next best."""
        with _opening:
            return _opened(devices.choose(index))

    @staticmethod
    def libraries_for(targets: Sequence[str], codecs: Sequence[Codec]) -> Sequence[Library]:
        return libraries.needed_for(codecs)

    @staticmethod
    def examine() -> Iterator[Finding]:
        """Yield the devices, and whether the default one works. A lack of Vulkan is no fault, as nothing needs it."""
        try:
            found = devices.find()
            opened = VulkanBackend.open()
        except PluginError as error:
            yield Finding("vulkan", "not usable, and only --moe-device vulkan would need it", remedy=str(error))
            return
        names = ", ".join(f"{device}, which lacks {device.lacks}" if device.lacks else str(device) for device in found)
        try:
            yield Finding(
                "vulkan", f"{names}; {opened.argument} is the default, and {gpu_check.try_usual_kernels(opened)}"
            )
        except PluginError as error:
            yield Finding("vulkan", f"{names}; {opened.argument} is not usable", "warning", str(error))

    def libraries(self, codecs: Iterable[Codec]) -> Sequence[Library]:
        return libraries.needed_for(codecs)

    def free_bytes(self) -> int:
        free = c_int64()
        runtime().moe_vulkan_free_bytes(self._handle, free)
        return min(free.value, available_bytes()) if self._is_software else free.value

    def copier(self, size: int) -> Callable[[], object]:
        return functools.partial(runtime().moe_vulkan_copy_half, self._workspace, self._buffer(2 * size))

    def prepare(self, config: LayerConfig, split: Split) -> VulkanBuilder:
        self._check_kernels(config, split)
        return self._builder(config, split)

    def _builder(self, config: LayerConfig, split: Split) -> VulkanBuilder:
        return VulkanBuilder(self, config, split, self._workspace)

    @functools.cached_property
    def _workspace(self) -> Handle:
        stages = {name: shader(source) for name, source in libraries.STAGES.items()}
        spec = runtime().WorkspaceSpec(device=self._handle.address, buffer_bytes=BUFFER_BYTES, **stages)
        return Handle("workspace", spec, needs=self._handle)

    def _buffer(self, size: int) -> Handle:
        return Handle("buffer", self._handle, size, needs=self._handle)

    def _check_kernels(self, like: LayerConfig, split: Split) -> None:
        """Run the check at start, once for each kind of layer.

        Its whole batch takes the shader for groups of routes, and its tokens one by one take the other.
        """
        key = ExpertsChoice.of(like, like.options), like.tier, split is Split.NONE
        if key not in self._checked:
            cache.provide(self.libraries(filter(None, like.codecs)))
            gpu_check.check_kernels(like, split, self._builder, [1], _REMEDY)
            self._checked.add(key)


BACKEND = VulkanBackend
_opened = functools.cache(VulkanBackend)
_opening = threading.Lock()
