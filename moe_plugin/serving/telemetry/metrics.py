"""Gets the workers' figures to the engine's /metrics, as files in prometheus_client's multiprocess format.

That library is imported late: it chooses its mode when first imported, and SGLang prepares for that only at start.
"""

import functools
import os
import tempfile
import uuid
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from moe_plugin.backends.usage import Usage
from moe_plugin.host.page_placement import PagePlacement
from moe_plugin.util.log import log

_ENGINES_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
_PLUGINS_FOLDER = "_MOE_PLUGIN_METRICS_DIR"

HELP = {
    "routes_total": "Routes, by where they ran.",
    "inactive_routes_total": "Routes that were padding, or another rank's.",
    "cpu_seconds_total": "Time that the CPU's experts took.",
    "cpu_read_bytes_total": "Bytes of weights that the CPU's experts read.",
    "cpu_read_bytes_per_second": "The rate at which they read, when they last ran.",
    "swaps_total": "Experts that moved to the GPU, each in place of another.",
    "failed_swaps_total": "Times that copying experts to the GPU failed.",
    "missed_routes_total": "Routes on the CPU whose expert had to be read from the store.",
    "disk_read_bytes_total": "Bytes of experts that were read from the store into RAM.",
    "disk_wait_seconds_total": "Time that the CPU's experts waited for the store.",
    "expert_bytes": "Bytes of weights held, by device.",
    "own_node_ratio": "The share of the experts in RAM that is on its own NUMA node.",
    "huge_page_ratio": "The share of the experts in RAM that is in huge pages.",
    "decode_threads": "Threads that were chosen for the latest decoding batch.",
    "info": "Always 1. Its labels give the plugin's version, the kernels and the placement.",
}


@functools.cache  # which keeps the folder until the process ends
def collect_in_this_process() -> object:
    """Add the workers' metrics to this process's, unless the engine does. Call it before any worker starts."""
    if _ENGINES_FOLDER in os.environ:
        return None
    from prometheus_client import REGISTRY
    from prometheus_client.multiprocess import MultiProcessCollector

    folder = tempfile.TemporaryDirectory(prefix="moe-plugin-metrics-", ignore_cleanup_errors=True)
    os.environ[_PLUGINS_FOLDER] = folder.name
    MultiProcessCollector(REGISTRY, folder.name)
    return folder


@functools.cache
def serve(host: str, port: int) -> None:
    """Serve the workers' metrics over HTTP, on a host where the engine has no server."""
    from prometheus_client import CollectorRegistry, start_http_server
    from prometheus_client.multiprocess import MultiProcessCollector

    registry = CollectorRegistry()
    MultiProcessCollector(registry, _folder())
    try:
        start_http_server(port, host, registry)
    except OSError as error:
        log.warning("this host's metrics are not served at %s:%d: %s. Give another --port.", host, port, error)
    else:
        log.info("this host's metrics are at http://%s:%d/metrics", host, port)


def _folder() -> str | None:
    return os.environ.get(_ENGINES_FOLDER) or os.environ.get(_PLUGINS_FOLDER)


class Publisher:
    """Writes a worker's metrics. It does nothing if no one collects them on its host."""

    def __init__(self, worker: str, held: Mapping[str, int]) -> None:
        from prometheus_client.mmap_dict import MmapedDict

        self._worker = worker
        self._last = Usage()
        folder = _folder()
        name = uuid.uuid4().hex
        self._files = {
            kind: MmapedDict(str(Path(folder) / f"{kind}_{name}.db"))
            for kind in ("counter", "gauge_sum")
            if folder and os.access(folder, os.W_OK)
        }
        self._set("cpu_read_bytes_per_second", 0)
        self.publish(self._last, held)

    def publish(self, usage: Usage, held: Mapping[str, int]) -> None:
        """Write the worker's totals, and the bytes of experts that it holds on each device."""
        for device, count in held.items():
            self._set("expert_bytes", count, device=device)
        self._set("routes_total", usage.cpu_routes, where="cpu")
        self._set("routes_total", usage.gpu_routes, where="gpu")
        self._set("routes_total", usage.streamed_routes, where="streamed")
        self._set("inactive_routes_total", usage.inactive_routes)
        self._set("cpu_seconds_total", usage.cpu_nanoseconds / 1e9)
        self._set("cpu_read_bytes_total", usage.cpu_bytes)
        self._set("swaps_total", usage.swaps)
        self._set("failed_swaps_total", usage.failed_swaps)
        self._set("missed_routes_total", usage.missed_routes)
        self._set("disk_read_bytes_total", usage.disk_bytes)
        self._set("disk_wait_seconds_total", usage.disk_nanoseconds / 1e9)
        recent = usage - self._last
        if recent.cpu_nanoseconds:
            if recent.cpu_bytes:
                self._set("cpu_read_bytes_per_second", recent.cpu_bytes_per_second)
            self._last = usage

    def publish_info(self, kernel: str, placement: str) -> None:
        self._set("info", 1, version=metadata.version("moe-plugin"), kernel=kernel, placement=placement)

    def publish_pages(self, pages: PagePlacement) -> None:
        """Write the shares that are known."""
        for metric, share in (("own_node_ratio", pages.on_own_node), ("huge_page_ratio", pages.in_huge_pages)):
            if share is not None:
                self._set(metric, share)

    def publish_decode_threads(self, threads: int) -> None:
        self._set("decode_threads", threads)

    def _set(self, metric: str, value: float, **labels: str) -> None:
        from prometheus_client.mmap_dict import mmap_key

        file = self._files.get("counter" if metric.endswith("_total") else "gauge_sum")
        if file:
            name = f"moe_plugin_{metric}"
            labels = labels | {"worker": self._worker}
            key = mmap_key(name.removesuffix("_total"), name, list(labels), list(labels.values()), HELP[metric])
            file.write_value(key, value, 0)
