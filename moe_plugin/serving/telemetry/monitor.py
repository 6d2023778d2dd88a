"""Follows a worker's steps: tells traffic from warm-up, lets experts move, and reports."""

import dataclasses
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar, cast

from moe_plugin.backends.base import Backend, Layer
from moe_plugin.backends.gpu.layer import GpuLayer
from moe_plugin.backends.usage import Usage
from moe_plugin.serving.swapping.mover import Mover
from moe_plugin.serving.telemetry.metrics import Publisher
from moe_plugin.util.log import format_bytes, log

PUBLISH_SECONDS, LOG_SECONDS = 1.0, 10.0
_PLACES = {"cpu": "the CPU", "gpu": "the GPU", "disk": "disk"}

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class Monitor:
    def __init__(self, most_warm_up_steps: float = math.inf) -> None:
        self._warm_up_steps = most_warm_up_steps
        self.layers: Sequence[Layer] = ()
        self._backends: set[Backend] = set()
        self._mover: Mover | None = None
        self._lock = threading.Lock()
        self.is_asleep = False
        self._is_counting, self._counted, self._start = False, Usage(), Usage()

    def attach(self, layers: Sequence[Layer], worker: str) -> None:
        if not layers:
            return
        self.layers, self._backends = layers, {layer.backend for layer in layers}
        if adapting := [layer for layer in layers if layer.adapts and layer.device_experts]:
            self._mover = Mover(cast(list[GpuLayer], adapting))
        arguments = (weakref.ref(self), Publisher(worker, self.held()), worker)
        threading.Thread(target=_report, args=arguments, name="moe-plugin reports", daemon=True).start()

    def watching(
        self, step: Callable[_Parameters, _Result], is_probe: Callable[..., bool] = lambda *_, **__: False
    ) -> Callable[_Parameters, _Result]:
        """Wraps the engine's step, which is the only Python that is sure to run when graphs are replayed."""

        @functools.wraps(step)
        def watched(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            if self.is_asleep:  # an engine may yet take an empty step
                return step(*args, **kwargs)
            for backend in self._backends:
                backend.before_step()
            self._warm_up_steps -= 1
            self._count(self._warm_up_steps < 0 and not is_probe(*args, **kwargs))
            if self._mover and self._is_counting:
                self._mover.step()
            return step(*args, **kwargs)

        return watched

    def ending_warm_up(self, function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        @functools.wraps(function)
        def last_of_warm_up(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            result = function(*args, **kwargs)
            self._warm_up_steps = 0
            return result

        return last_of_warm_up

    def settle(self) -> None:
        """Waits for the uploads that are under way, so that every slot's expert is known."""
        for backend in self._backends:
            backend.synchronize()
        if self._mover:
            self._mover.settle()

    def held(self) -> dict[str, int]:
        """Bytes of experts, by device."""
        return {
            "cpu": sum(layer.on_host.filled_bytes() for layer in self.layers),
            "gpu": 0 if self.is_asleep else sum(layer.device_bytes for layer in self.layers),
            "disk": sum(layer.bytes_in_store for layer in self.layers),
        }

    def usage(self) -> Usage:
        """What the layers have done for requests, without warm-up and health checks. Every read of the disk counts."""
        with self._lock:
            total = self._total()
            counted = self._counted + (total - self._start) if self._is_counting else self._counted
        counted = dataclasses.replace(counted, disk_bytes=total.disk_bytes)
        return counted + Usage(swaps=self._mover.swaps, failed_swaps=self._mover.failures) if self._mover else counted

    def _total(self) -> Usage:
        return sum((layer.usage() for layer in self.layers), Usage())

    def _count(self, is_traffic: bool) -> None:
        """This changes only when the server is idle, so waiting for the GPU costs nothing."""
        if is_traffic == self._is_counting:
            return
        for backend in self._backends:
            backend.synchronize()
        if self._mover and not is_traffic:
            self._mover.pause()
        with self._lock:
            now = self._total()
            if self._is_counting:
                self._counted += now - self._start
            self._is_counting, self._start = is_traffic, now


def _report(reference: weakref.ref[Monitor], publisher: Publisher, worker: str) -> None:
    """Runs on its own thread, since no step follows the last of a request. It keeps no layer alive."""
    logged, logged_at = Usage(), time.monotonic()
    while monitor := reference():
        usage, held, now = monitor.usage(), monitor.held(), time.monotonic()
        del monitor
        publisher.publish(usage, held)
        if now - logged_at >= LOG_SECONDS:
            if (recent := usage - logged).routes:
                sizes = ", ".join(f"{format_bytes(size)} on {_PLACES[name]}" for name, size in held.items() if size)
                log.info("worker %s: %s; %s", worker, recent.describe(now - logged_at), sizes)
            logged, logged_at = usage, now
        time.sleep(PUBLISH_SECONDS)
