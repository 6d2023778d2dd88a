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
from moe_plugin.backends.native import runtime
from moe_plugin.backends.usage import Usage
from moe_plugin.serving.swapping.mover import Mover
from moe_plugin.serving.telemetry.metrics import Publisher
from moe_plugin.serving.telemetry.page_report import PageReport
from moe_plugin.util.log import format_bytes, log

PUBLISH_SECONDS = 1.0
LOG_SECONDS = 10.0
_PLACES = {"cpu": "the CPU", "gpu": "the GPU", "disk": "disk"}

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class Monitor:
    """Counts what one worker's layers do for real requests, and runs their mover."""

    def __init__(self, most_warm_up_steps: float = math.inf) -> None:
        self._warm_up_steps = most_warm_up_steps
        self.layers: Sequence[Layer] = ()
        self._backends: set[Backend] = set()
        self._mover: Mover | None = None
        self._lock = threading.Lock()
        self.is_asleep = False
        self._is_counting = False
        self._counted = Usage()
        self._start = Usage()

    def attach(self, layers: Sequence[Layer], worker: str, placement: str = "cpu") -> None:
        """Start to follow these layers, and to report on them from a thread."""
        if not layers:
            return
        self.layers = layers
        self._backends = {layer.backend for layer in layers}
        adapting = [layer for layer in layers if layer.adapts and layer.device_experts]
        if adapting:
            self._mover = Mover(cast(list[GpuLayer], adapting))
        held = self.held()
        publisher = Publisher(worker, held)
        publisher.publish_info(",".join(sorted({layer.kernel for layer in layers})), placement)
        arguments = (weakref.ref(self), publisher, PageReport(layers, held["cpu"]), worker)
        threading.Thread(target=_report, args=arguments, name="moe-plugin reports", daemon=True).start()

    def watching(
        self, step: Callable[_Parameters, _Result], is_probe: Callable[..., bool] = lambda *_, **__: False
    ) -> Callable[_Parameters, _Result]:
        """Return the engine's step, wrapped to count routes and move experts. `is_probe` tells a health check.

        The step is the only Python that is sure to run when graphs are replayed.
        """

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
        """Return the function, wrapped so that the steps after it count as traffic."""

        @functools.wraps(function)
        def last_of_warm_up(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            result = function(*args, **kwargs)
            self._warm_up_steps = 0
            return result

        return last_of_warm_up

    def settle(self) -> None:
        """Wait for the uploads that are under way, so that every slot's expert is known."""
        for backend in self._backends:
            backend.synchronize()
        if self._mover:
            self._mover.settle()

    def held(self) -> dict[str, int]:
        """Return the bytes of experts, by device."""
        return {
            "cpu": sum(layer.on_host.filled_bytes() for layer in self.layers),
            "gpu": 0 if self.is_asleep else sum(layer.device_bytes for layer in self.layers),
            "disk": sum(layer.bytes_in_store for layer in self.layers),
        }

    def usage(self) -> Usage:
        """Return what the layers have done for requests, without warm-up and health checks.

        Every read of the disk counts.
        """
        with self._lock:
            total = self._total()
            counted = self._counted + (total - self._start) if self._is_counting else self._counted
        counted = dataclasses.replace(counted, disk_bytes=total.disk_bytes)
        if self._mover:
            return counted + Usage(swaps=self._mover.swaps, failed_swaps=self._mover.failures)
        return counted

    def _total(self) -> Usage:
        return sum((layer.usage() for layer in self.layers), Usage())

    def _count(self, is_traffic: bool) -> None:
        """Start or stop counting. That happens only when the server is idle, so waiting for the GPU costs nothing."""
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
            self._is_counting = is_traffic
            self._start = now


def _report(reference: weakref.ref[Monitor], publisher: Publisher, page_report: PageReport, worker: str) -> None:
    """Publish and log a monitor's figures for as long as it exists.

    It runs on its own thread, since no step follows the last of a request, and it keeps no layer alive.
    """
    logged = Usage()
    logged_at = time.monotonic()
    while True:
        monitor = reference()
        if monitor is None:
            return
        usage = monitor.usage()
        held = monitor.held()
        now = time.monotonic()
        pages = page_report.update(held["cpu"])
        del monitor
        publisher.publish(usage, held)
        publisher.publish_decode_threads(runtime.decoding_threads())
        if pages:
            publisher.publish_pages(pages)
        if now - logged_at >= LOG_SECONDS:
            recent = usage - logged
            if recent.routes:
                sizes = ", ".join(f"{format_bytes(size)} on {_PLACES[name]}" for name, size in held.items() if size)
                log.info("worker %s: %s; %s", worker, recent.describe(now - logged_at), sizes)
            logged = usage
            logged_at = now
        time.sleep(PUBLISH_SECONDS)
