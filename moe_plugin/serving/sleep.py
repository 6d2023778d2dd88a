"""Gives the plugin's VRAM back while the engine sleeps."""

import weakref

from moe_plugin.backends.base import Backend, Layer
from moe_plugin.backends.engine_gpu import EngineGpu
from moe_plugin.serving.telemetry.monitor import Monitor
from moe_plugin.util.errors import OutOfMemoryError, PluginError
from moe_plugin.util.log import format_bytes, log

CANNOT_WAKE = (
    "moe-plugin: {} discards the weights, and they cannot be reloaded, so the server could not wake. Nothing was "
    "released. {}"
)


class Sleeper:
    """Puts a worker's experts to sleep, and wakes them.

    A worker has one. Its models, such as a draft and its target, share a GPU's buffers, so they sleep as one.
    """

    def __init__(self) -> None:
        self._monitors: weakref.WeakSet[Monitor] = weakref.WeakSet()

    def add(self, monitor: Monitor) -> None:
        self._monitors.add(monitor)

    def sleep(self) -> None:
        if any(monitor.is_asleep for monitor in self._monitors):
            return
        for monitor in self._monitors:
            monitor.settle()
        for backend, layers in self._gpus().items():
            if not isinstance(backend, EngineGpu):
                log.warning("experts stay on %s during sleep. Only the engine's own GPU is freed.", backend.name)
                continue
            self._set_asleep(True)  # first, since after a failure some of the memory may be gone
            try:
                log.info("asleep: gave back %s of %s", format_bytes(backend.sleep(layers)), backend.name)
            except OutOfMemoryError as error:  # which would end the server, where the other ranks have gone to sleep
                self._set_asleep(False)
                log.warning("experts stay on %s during sleep, because %s", backend.name, error)

    def wake(self) -> None:
        if not any(monitor.is_asleep for monitor in self._monitors):
            return
        for backend, layers in self._gpus().items():
            if not isinstance(backend, EngineGpu):
                continue
            try:
                backend.wake(layers)
            except PluginError as error:
                raise type(error)(f"moe-plugin: the experts cannot wake yet: {error}") from error
        self._set_asleep(False)
        log.info("awake")

    def _set_asleep(self, is_asleep: bool) -> None:
        for monitor in self._monitors:
            monitor.is_asleep = is_asleep

    def _gpus(self) -> dict[Backend, list[Layer]]:
        """Return the layers of each GPU."""
        layers = [layer for monitor in self._monitors for layer in monitor.layers if layer.backend.is_gpu]
        gpus = {layer.backend for layer in layers}
        return {gpu: [layer for layer in layers if layer.backend is gpu] for gpu in gpus}
