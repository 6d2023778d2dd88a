"""How much host memory to pin, and what that costs.

The GPU copies pinned experts by itself, at the bus's rate. The others go through a small ring, at one core's rate.
"""

import os
import platform
import weakref
from typing import Protocol

from moe_plugin.backends.base import Options
from moe_plugin.host import memory
from moe_plugin.util.amounts import parse_ram_budget
from moe_plugin.util.log import format_bytes, log
from moe_plugin.util.rounding import ceil_div

PAGE_TABLE_BYTES_PER_GIB = 3 << 20  # eight bytes for each page of 4 KiB make 2 MiB, and up to 3 have been reported
RESERVE_BYTES = 2 << 30  # that `auto` leaves to others, or a tenth of the limit if that is more
HEAD_ROOM_BYTES = 1 << 30  # that the engine must still be able to pin, whatever the budget
_VARIABLE = "MOE_PLUGIN_PIN"


def page_table_bytes(pinned_bytes: int) -> int:
    """Return the VRAM that the driver takes to map that much host memory."""
    return ceil_div(pinned_bytes * PAGE_TABLE_BYTES_PER_GIB, 2**30)


def ram_bytes() -> int:
    """Return the whole machine's RAM, since that is what the system's limit on pinning goes by."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def budget_bytes(setting: str, ram: int, is_wsl: bool = False) -> int:
    """Return how much all the ranks of a host may pin for their experts."""
    amount = parse_ram_budget(setting)
    if amount:
        return int(amount.value * ram if amount.unit == "share" else amount.value)
    limit = ram // 2 if is_wsl else ram  # WSL2 refuses near there, for all processes together
    return max(limit - max(limit // 10, RESERVE_BYTES), 0)


class Pinnable(Protocol):
    """A layer whose experts in RAM can be pinned."""

    host_bytes: int

    def pin(self) -> bool:
        """Pin all of its experts, or return False if the system refuses."""

    def unpin(self) -> None: ...

    def could_pin(self, size: int) -> bool:
        """Return whether the system would pin that many more bytes."""


class PinnedLayers:
    """The layers whose experts this process has pinned, on any GPU and of any model."""

    def __init__(self) -> None:
        self._was_refused = False
        self._has_logged = False
        self._layers: weakref.WeakKeyDictionary[Pinnable, int] = weakref.WeakKeyDictionary()

    @property
    def pinned_bytes(self) -> int:
        return sum(self._layers.values())

    def left(self, limit: int) -> int:
        """Return how many more bytes may be pinned under that limit. After the system has refused, none may."""
        return 0 if self._was_refused else max(limit - self.pinned_bytes, 0)

    def offer(self, layer: Pinnable, limit: int) -> bool:
        """Pin all of the layer's experts or none, and return whether they were pinned."""
        if layer.host_bytes > self.left(limit):
            self._log_budget_once(limit)
        elif layer.pin():
            self._layers[layer] = layer.host_bytes
        else:
            self._back_off()
        return layer in self._layers

    def leave_head_room(self) -> None:
        """Unpin some layers if the engine could pin no more memory for itself.

        It is called when loading ends, since the last layer, or another rank's, may have fitted with nothing to spare.
        """
        size = min(HEAD_ROOM_BYTES, memory.available_bytes() // 2)
        any_layer = next(iter(self._layers), None)
        if size and any_layer and not any_layer.could_pin(size):
            self._back_off()

    def _back_off(self) -> None:
        """Unpin HEAD_ROOM_BYTES and pin no more, since the engine's own next request would pass the system's limit."""
        most = self.pinned_bytes - HEAD_ROOM_BYTES
        while self._layers and self.pinned_bytes > most:
            layer, _ = self._layers.popitem()
            layer.unpin()
        self._was_refused = True
        self._has_logged = True
        log.warning(
            "the system would not pin more memory, so only %s of this worker's experts are pinned, and long prompts "
            "reach the GPU more slowly. WSL2 allows about half of RAM for all programs together. End others that pin "
            "memory, or set --moe-pin lower to skip the attempt.",
            format_bytes(self.pinned_bytes),
        )

    def _log_budget_once(self, limit: int) -> None:
        if not self._has_logged:
            self._has_logged = True
            log.info(
                "this worker may pin %s of experts, and long prompts reach the GPU more slowly in the layers beyond "
                "that. --moe-pin sets the amount.",
                format_bytes(limit),
            )


pinned = PinnedLayers()


def limit_of(options: Options) -> int:
    """Return the bytes that this process may pin, which are its part of the host's budget."""
    setting = options.pin or os.environ.get(_VARIABLE) or "auto"
    is_wsl = "microsoft" in platform.release().lower()
    try:
        return budget_bytes(setting, ram_bytes(), is_wsl) // options.ranks_on_host
    except ValueError as error:
        raise ValueError(f"{_VARIABLE} {setting!r}: {error}") from None
