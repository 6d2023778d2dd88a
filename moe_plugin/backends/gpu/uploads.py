"""How experts come to a GPU's slots while it serves.

A swap has three steps. `remap` returns the evicted expert to the CPU, which leaves its slot vacant. `start` copies the
new one into that slot, beside the engine's work. Once it has arrived, `remap` gives it the slot. So no call sees half
an expert or waits for a copy, a failed copy has touched nothing in use, and no address changes under a graph.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

NO_SLOT = VACANT = -1  # of an expert on the CPU, and in a layer's `device_experts`


class MovableExperts(Protocol):
    """What uploads need of a layer."""

    experts: int

    def note_move(self, expert: int, slot: int) -> None: ...


class SlotChange(NamedTuple):
    """An expert of one of the layers, and the slot that it gets. With NO_SLOT, it returns to the CPU."""

    layer: int
    expert: int
    slot: int


class Uploads(ABC):
    """Moves the experts of layers on one device, whose every expert the CPU has. No method waits for the device."""

    def __init__(self, layers: Sequence[MovableExperts]) -> None:
        self._layers = layers
        self._shape = len(layers), max(layer.experts for layer in layers)

    def route_counts(self) -> np.ndarray:
        """Return the routes so far, by layer and expert. Calls that are under way may be missing."""
        counts = np.zeros(self._shape, np.int64)
        self._read_counts(counts)
        return counts

    def remap(self, changes: Sequence[SlotChange]) -> None:
        """Change slots after every call made so far, and before any later one. No expert may be named twice."""
        self._remap(changes)
        for index, expert, slot in changes:
            self._layers[index].note_move(expert, slot)

    @abstractmethod
    def start(self, uploads: Sequence[SlotChange], first_number: int) -> None:
        """Begin to copy experts that are held in RAM into vacant slots. The uploads get consecutive numbers."""

    @abstractmethod
    def last_arrived(self) -> int:
        """Return the number up to which every upload has ended, or -1. Raise PluginError if one has failed."""

    @abstractmethod
    def _read_counts(self, counts: np.ndarray) -> None: ...

    @abstractmethod
    def _remap(self, changes: Sequence[SlotChange]) -> None: ...
