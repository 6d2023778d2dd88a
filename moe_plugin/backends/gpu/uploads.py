"""How experts come to a GPU's slots while it serves.

A swap has three steps. `remap` returns the evicted expert to the CPU, which leaves its slot vacant. `start` copies the
new one into that slot, beside the engine's work. Once it has arrived, `remap` gives it the slot. So no call sees half
an expert or waits for a copy, a failed copy has touched nothing in use, and no address changes under a graph.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from moe_plugin.backends.gpu.layer import GpuLayer

NO_SLOT = VACANT = -1  # of an expert on the CPU, and in a layer's `device_experts`


class SlotChange(NamedTuple):
    layer: int
    expert: int
    slot: int


class Uploads(ABC):
    """Serves layers of one device, whose every expert the CPU has. No method waits for the device."""

    def __init__(self, layers: Sequence["GpuLayer"]) -> None:
        self._layers, self._shape = layers, (len(layers), max(layer.experts for layer in layers))

    def route_counts(self) -> np.ndarray:
        """By layer and expert, since the layers were built. It may lack calls that are under way."""
        self._read_counts(counts := np.zeros(self._shape, np.int64))
        return counts

    def remap(self, changes: Sequence[SlotChange]) -> None:
        """Takes effect after every call made so far, and before any later one. No expert may be named twice."""
        self._remap(changes)
        for index, expert, slot in changes:
            self._layers[index].note_move(expert, slot)

    @abstractmethod
    def start(self, uploads: Sequence[SlotChange], first_number: int) -> None:
        """Copies experts, which are held in RAM, into vacant slots. They are numbered from there on."""

    @abstractmethod
    def last_arrived(self) -> int:
        """The number up to which every upload has ended, or -1. It raises PluginError if one has failed."""

    @abstractmethod
    def _read_counts(self, counts: np.ndarray) -> None: ...

    @abstractmethod
    def _remap(self, changes: Sequence[SlotChange]) -> None: ...


def native_array(kind: Any, items: Sequence[object]) -> tuple[Any, int]:
    """The two arguments that stand for a list."""
    return (kind * len(items))(*items), len(items)
