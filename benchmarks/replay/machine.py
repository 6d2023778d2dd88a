"""Layers that only count, and a link that only keeps time. The mover, its policy and its budget are the server's."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from moe_plugin.backends.gpu.layer import GpuLayer
from moe_plugin.backends.gpu.uploads import VACANT, SlotChange, Uploads
from moe_plugin.serving.swapping.mover import Mover


@dataclass(frozen=True)
class Machine:
    """By default, the experts of Qwen3-30B-A3B in int4, pinned, beside PCIe 4.0 x16."""

    expert_bytes: int = 2_500_000
    link_bytes_per_second: float = 25e9
    gap_seconds: float = 150e-6  # for which the CPU waits before each layer; uploads get no other time
    upload_reads: int = 1


class Outcome(NamedTuple):
    """For each token."""

    hits: np.ndarray  # routes that found their expert on the GPU
    uploads: np.ndarray


class CountingLayer:
    note_move, top_k = GpuLayer.note_move, 1

    def __init__(self, experts: int, held: int, machine: Machine) -> None:
        self.experts, self.device_experts, self.machine = experts, list(range(held)), machine
        self.expert_bytes, self.upload_reads = machine.expert_bytes, machine.upload_reads
        self.on_host = SimpleNamespace(slices=[0], hold=lambda _: True, release=id, note_on_gpu=lambda *_: None)
        self.routes, self.contents = np.zeros(experts, np.int64), list(range(held))

    def uploads_for(self, layers: Sequence["CountingLayer"]) -> "Link":
        self.link = Link(layers)
        return self.link

    def run(self, ids: np.ndarray) -> np.ndarray:
        """Takes ids by token, and returns each token's hits."""
        self.top_k = ids.shape[1]
        self.routes += np.bincount(ids[ids >= 0], minlength=self.experts)
        if any(named not in (VACANT, there) for named, there in zip(self.device_experts, self.contents, strict=True)):
            raise AssertionError("a slot is in use that does not hold its expert")
        return (np.isin(ids, self.device_experts) & (ids >= 0)).sum(1)


class Link(Uploads):
    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__(layers)
        self._counting: Sequence[CountingLayer] = layers
        self._queue: deque[tuple[int, SlotChange]] = deque()
        self._last_arrived, self._carried_bytes, self.started = -1, 0.0, 0

    def start(self, uploads: Sequence[SlotChange], first_number: int) -> None:
        self._queue += enumerate(uploads, first_number)
        self.started += len(uploads)
        for index, _, slot in uploads:
            self._counting[index].contents[slot] = VACANT

    def carry(self, size: float) -> None:
        self._carried_bytes += size
        while self._queue and (layer := self._counting[self._queue[0][1].layer]).expert_bytes <= self._carried_bytes:
            self._last_arrived, upload = self._queue.popleft()
            layer.contents[upload.slot] = upload.expert
            self._carried_bytes -= layer.expert_bytes
        if not self._queue:
            self._carried_bytes = 0

    def last_arrived(self) -> int:
        return self._last_arrived

    def _read_counts(self, counts: np.ndarray) -> None:
        for row, layer in zip(counts, self._counting, strict=True):
            row[: layer.experts] = layer.routes

    def _remap(self, changes: Sequence[SlotChange]) -> None:
        pass


def replay(routes: np.ndarray, experts: int, held: int, machine: Machine, step_tokens: int = 1) -> Outcome:
    """The GPU starts with the first ids. An expert that one step asks for travels in the next, and serves the third.

    A slot serves nobody meanwhile. Decisions take no time, so every step gets one.
    """
    layers: list[Any] = [CountingLayer(experts, held, machine) for _ in range(routes.shape[1])]
    mover, link, outcome = Mover(layers, clock=float), layers[0].link, Outcome(*np.zeros((2, len(routes))))
    for first in range(0, len(routes), step_tokens):
        tokens, before = slice(first, first + step_tokens), link.started
        mover.step()
        outcome.uploads[tokens] = (link.started - before) / len(routes[tokens])
        outcome.hits[tokens] = sum(layer.run(routes[tokens, index]) for index, layer in enumerate(layers))
        link.carry(len(layers) * machine.gap_seconds * machine.link_bytes_per_second)
    return outcome
