"""How much host memory to pin, and what that costs.

The GPU copies pinned experts by itself, at the bus's rate. The others go through a small ring, at one core's rate.
"""

import os
import platform
import weakref
from typing import Protocol

from moe_plugin.amounts import Amount
from moe_plugin.log import format_bytes, log
from moe_plugin.machine import memory

PAGE_TABLE_BYTES_PER_GIB = 3 << 20  # eight bytes for each page of 4 KiB make 2 MiB, and up to 3 have been reported
RESERVE_BYTES = 2 << 30  # that `auto` leaves to others, or a tenth of the limit if that is more
HEAD_ROOM_BYTES = 1 << 30  # that the engine must still be able to pin, whatever the budget
_VARIABLE = "MOE_PLUGIN_PIN"


def page_table_bytes(pinned_bytes: int) -> int:
    """The VRAM that the driver takes to map that much host memory."""
    return -(-pinned_bytes * PAGE_TABLE_BYTES_PER_GIB >> 30)


def parse(setting: str) -> Amount | None:
    """None for auto."""
    if setting == "auto":
        return None
    try:
        amount = Amount.parse(setting)
        if amount.unit != "experts" or amount.value == 0:
            return amount
    except ValueError:
        pass
    raise ValueError("expected auto, a size or a share of RAM up to 100%, such as 0, 64GiB or 40%")


def ram_bytes() -> int:
    """Of the machine, since that is what the system's limit on pinning goes by."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def budget_bytes(setting: str, ram: int, is_wsl: bool = False) -> int:
    """For the experts of all the ranks of a host."""
    if amount := parse(setting):
        return int(amount.value * ram if amount.unit == "share" else amount.value)
    limit = ram // 2 if is_wsl else ram  # WSL2 refuses near there, for all processes together
    return max(limit - max(limit // 10, RESERVE_BYTES), 0)


class Pinnable(Protocol):
    host_bytes: int

    def pin(self) -> bool:
        """False if the system refuses."""

    def unpin(self) -> None: ...

    def could_pin(self, size: int) -> bool:
        """Whether the system would pin that many further bytes."""


class Ledger:
    """This process's part of the budget, and the layers that have drawn on it."""

    def __init__(self, limit: int) -> None:
        self.limit, self._was_refused, self._has_told = limit, False, False
        self._layers: weakref.WeakKeyDictionary[Pinnable, int] = weakref.WeakKeyDictionary()

    @property
    def pinned_bytes(self) -> int:
        return sum(self._layers.values())

    @property
    def left(self) -> int:
        return 0 if self._was_refused else max(self.limit - self.pinned_bytes, 0)

    def offer(self, layer: Pinnable) -> bool:
        """Pins all of the layer's experts or none, and returns which."""
        if layer.host_bytes > self.left:
            self._tell_of_budget()
        elif layer.pin():
            self._layers[layer] = layer.host_bytes
        else:
            self._back_off()
        return layer in self._layers

    def leave_head_room(self) -> None:
        """For when loading ends: the last layer, or another rank's, may have fitted with nothing to spare."""
        size = min(HEAD_ROOM_BYTES, memory.available_bytes() // 2)
        if size and (layer := next(iter(self._layers), None)) and not layer.could_pin(size):
            self._back_off()

    def _back_off(self) -> None:
        """The system's limit is near, and the engine's own next request would fail."""
        most = self.pinned_bytes - HEAD_ROOM_BYTES
        while self._layers and self.pinned_bytes > most:
            self._layers.popitem()[0].unpin()
        self._was_refused = self._has_told = True
        log.warning(
            "the system would not pin more memory, so only %s of this worker's experts are pinned, and long prompts "
            "reach the GPU more slowly. WSL2 allows about half of RAM for all programs together. End others that pin "
            "memory, or set --moe-pin lower to skip the attempt.",
            format_bytes(self.pinned_bytes),
        )

    def _tell_of_budget(self) -> None:
        if not self._has_told:
            self._has_told = True
            log.info(
                "this worker may pin %s of experts, and long prompts reach the GPU more slowly in the layers beyond "
                "that. --moe-pin sets the amount.",
                format_bytes(self.limit),
            )


_ledger: Ledger | None = None


def set_budget(setting: str, ranks_on_host: int = 1) -> None:
    """What this process has pinned already, such as for the model that a draft follows, still counts."""
    global _ledger
    _ledger = _ledger or Ledger(0)
    _ledger.limit = budget_bytes(setting, ram_bytes(), _is_wsl()) // ranks_on_host


def ledger() -> Ledger:
    """Outside a server, the setting's variable gives the budget."""
    if not _ledger:
        setting = os.environ.get(_VARIABLE) or "auto"
        try:
            parse(setting)
        except ValueError as error:
            raise ValueError(f"{_VARIABLE} {setting!r}: {error}") from None
        set_budget(setting)
    assert _ledger
    return _ledger


def _is_wsl() -> bool:
    return "microsoft" in platform.release().lower()
