"""Says how far loading is. These are log lines, since a bar would garble the engine's own and a container's log."""

import time

from moe_plugin.util.log import format_bytes, log

_SECONDS_BETWEEN_LINES = 10


class Progress:
    """Logs the rate of loading and the time left, every few seconds."""

    def __init__(self, layers: int, total_bytes: int) -> None:
        self._layers = layers
        self._total_bytes = total_bytes
        self._done_layers = 0
        self._done_bytes = 0
        self._started_at = self._logged_at = time.monotonic()
        log.info("loading %s of experts, in %d layers", format_bytes(total_bytes), layers)

    def add_layer(self, size: int) -> None:
        self._done_layers += 1
        self._done_bytes += size
        now = time.monotonic()
        if now - self._logged_at < _SECONDS_BETWEEN_LINES or self._done_layers == self._layers:
            return
        rate = self._done_bytes / (now - self._started_at)
        self._logged_at = now
        log.info(
            "loaded %d of %d layers at %s a second; about %.0f s to go",
            self._done_layers,
            self._layers,
            format_bytes(rate),
            (self._total_bytes - self._done_bytes) / rate,
        )
