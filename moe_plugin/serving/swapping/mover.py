"""Carries out a policy's swaps between an engine's steps, and never waits for one."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from moe_plugin.backends.gpu import GpuLayer
from moe_plugin.serving.swapping.policy import Policy, Swap
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import log

STEPS_PER_DECISION = 8
SWAPS_PER_STEP = 2
BYTES_PER_SECOND = 2 << 30  # under a tenth of PCIe 4.0 x16, and about a hundredth of a server's memory bandwidth
_FAILURES_IN_A_ROW = 3


class Mover:
    # The movers of a process, such as those of a model and its draft, may share staging buffers. Only the copies that
    # were started last are sure to be there.
    _turn = threading.Lock()
    _latest_load: object = None

    def __init__(self, layers: Sequence[GpuLayer], clock: Callable[[], float] = time.monotonic) -> None:
        self._layers, self._clock = layers, clock
        self._policy = Policy([layer.experts for layer in layers])
        self._seen = self._routes()
        self._waiting: deque[Swap] = deque()
        self._load: list[tuple[Swap, int]] = []  # being copied, each to this offset
        self._steps = self._recent_failures = 0
        self._next_load_at, self._has_stopped = 0.0, False
        self.swaps = self.failures = 0

    def observe(self, is_traffic: bool = True) -> None:
        """Takes in the routes since the last call, or drops them."""
        before, self._seen = self._seen, self._routes()
        if is_traffic:
            self._policy.observe([now - then for now, then in zip(self._seen, before, strict=True)])

    def step(self) -> None:
        if self._has_stopped:
            return
        self._steps += 1
        with self._turn:
            if self._load:
                self._admit_if_staged()
            if self._steps % STEPS_PER_DECISION == 0 and not self._has_stopped:
                self._decide()
            if self._waiting and not self._load and self._clock() >= self._next_load_at:
                self._stage()

    def _routes(self) -> list[np.ndarray]:
        return [layer.route_counts().by_expert for layer in self._layers]

    def _decide(self) -> None:
        self.observe()
        if not self._load:  # which is about to change the placement
            held = [layer.device_experts for layer in self._layers]
            self._waiting = deque(self._policy.propose(held, STEPS_PER_DECISION * SWAPS_PER_STEP))

    def _stage(self) -> None:
        Mover._latest_load = self._load = []
        offset = 0
        while self._waiting:
            layer = self._layers[self._waiting[0].layer]
            if offset + layer.expert_bytes > layer.staging_bytes:
                break
            if not layer.on_host.hold((swap := self._waiting.popleft()).expert):
                continue  # it is on disk, and its next route will bring it to RAM
            self._load.append((swap, offset))
            try:
                layer.stage(swap.expert, offset)
            except PluginError as error:
                return self._give_up(error)
            offset += layer.expert_bytes
        self._next_load_at = self._clock() + offset / BYTES_PER_SECOND

    def _admit_if_staged(self) -> None:
        if Mover._latest_load is self._load:
            try:
                if not all(self._layers[swap.layer].is_staged() for swap, _ in self._load):
                    return
            except PluginError as error:
                return self._give_up(error)
            for swap, offset in self._load:
                try:
                    self._layers[swap.layer].admit(swap.expert, offset, swap.evicted)
                except PluginError as error:  # the device's maps agree with its slots, but perhaps not with our list
                    return self._give_up(error, is_final=True)
                self.swaps += 1
            self._recent_failures = 0
        self._end_load()

    def _end_load(self) -> None:
        for swap, _ in self._load:
            self._layers[swap.layer].on_host.release(swap.expert)
        self._load = []

    def _give_up(self, error: PluginError, is_final: bool = False) -> None:
        self._end_load()
        self._waiting.clear()
        self.failures += 1
        self._recent_failures += 1
        self._has_stopped = is_final or self._recent_failures == _FAILURES_IN_A_ROW
        log.warning("experts stay where they are%s, because %s", " from now on" if self._has_stopped else "", error)
