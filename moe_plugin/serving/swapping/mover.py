"""Carries out the policy's swaps between an engine's steps, within a budget of bytes and time, and without waiting."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from moe_plugin.backends.gpu.layer import GpuLayer
from moe_plugin.backends.gpu.uploads import NO_SLOT, VACANT, SlotChange
from moe_plugin.serving.swapping import policy
from moe_plugin.serving.swapping.forecast import Forecast
from moe_plugin.serving.swapping.ledger import Ledger
from moe_plugin.storage.store.pager import PagedExperts
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import log

# The most RAM traffic that unfinished uploads may need. It is about what PCIe 4.0 carries in the gaps of one step, so
# the link sets the pace, and no queue grows long enough to go stale or to block the thread that fills it.
BYTES_UNDER_WAY = 192 << 20
TIME_SHARE = 0.1  # of the engine's thread, above which some steps get no decision
MOST_STEPS_PER_DECISION = 8
DISK_READS = 8  # an evicted expert that is not in RAM comes from a drive, which is about so many times slower
_LEAST_SLICE_BYTES = 1 << 20  # a smaller slice counts as this, since it takes as many places in a queue
_STEPS_PER_SAVE = 32
_FAILURES_IN_A_ROW = 3


class Mover:
    """Swaps experts between RAM and the slots of one GPU, for all of its layers that adapt."""

    def __init__(self, layers: Sequence[GpuLayer], clock: Callable[[], float] = time.monotonic) -> None:
        self._layers = layers
        self._clock = clock
        self._uploads = layers[0].uploads_for(layers)
        self._seen = self._uploads.route_counts()  # as they were when last observed
        self._paged = {
            index: layer.on_host for index, layer in enumerate(layers) if isinstance(layer.on_host, PagedExperts)
        }
        saved = np.zeros(self._seen.shape)
        self._eviction_costs = np.zeros(len(layers))
        for index, paged in self._paged.items():
            saved[index, : len(paged.experts)] = paged.saved_scores
            if paged.slots < len(paged.experts):
                self._eviction_costs[index] = DISK_READS
        self._forecast = Forecast([layer.experts for layer in layers], saved)
        self._costs = self._eviction_costs + [layer.upload_reads for layer in layers]
        self._traffic = list(map(_traffic, layers))

        # By layer and slot: the expert that is there or on its way, and whether it may be replaced.
        self._slots = np.full((len(layers), max(len(layer.device_experts) for layer in layers)), VACANT)
        self._is_open = np.zeros(self._slots.shape, bool)
        for index, layer in enumerate(layers):
            self._slots[index, : len(layer.device_experts)] = layer.device_experts
            self._is_open[index, : len(layer.device_experts)] = True
            layer.chooser = _StreamedExpertChooser(self, index)
        self._ledger = Ledger(self._held(), credit=float(self._is_open.sum(1) @ self._costs))

        self._under_way: deque[SlotChange] = deque()
        self._started = 0  # which is also the next upload's number
        self._bytes_under_way = 0
        self._steps = 0
        self._unobserved_steps = 0
        self._saved_at = 0  # the step at which the pager was last given scores
        self._recent_failures = 0
        self._next_decision_at = 0.0
        self._is_serving = False
        self._has_stopped = False
        self.swaps = self.kept = self.failures = 0

    def pause(self) -> None:
        """Count no further route until the next step. Call it when the traffic has ended and the device is idle."""
        self._observe()
        self._is_serving = False

    def settle(self) -> None:
        """Give the uploaded experts their slots. Call it when the device is idle, so that every upload has arrived."""
        try:
            if not self._has_stopped:
                self._move(decides=False)
        except PluginError as error:
            self._give_up(error)

    def step(self) -> None:
        """Finish the uploads that have arrived, and start others if a decision is due. Call it before each step."""
        if self._has_stopped:
            return
        if not self._is_serving:
            self._seen = self._uploads.route_counts()
            self._is_serving = True
        began = self._clock()
        is_due = began >= self._next_decision_at or self._unobserved_steps >= MOST_STEPS_PER_DECISION
        try:
            self._move(decides=is_due)
        except PluginError as error:
            self._give_up(error)
        self._steps += 1
        self._unobserved_steps += 1
        if is_due:
            self._next_decision_at = began + (self._clock() - began) / TIME_SHARE

    def _held(self) -> np.ndarray:
        """Return whether the GPU holds each expert, by layer and expert. Those on their way do not count."""
        is_held = np.zeros(self._seen.shape, bool)
        is_there = self._is_open & (self._slots != VACANT)
        is_held[is_there.nonzero()[0], self._slots[is_there]] = True
        return is_held

    def _observe(self) -> None:
        """Pass the routes since the last call to the ledger and the forecast, and at times the scores to the pager."""
        counts = self._uploads.route_counts()
        routes = counts - self._seen
        self._seen = counts
        steps = max(self._unobserved_steps, 1)
        self._unobserved_steps = 0
        top_k = max(layer.top_k for layer in self._layers)
        if not self._forecast.is_prompt(routes, top_k, steps):  # whose experts may have been streamed
            self._ledger.earn(routes, self._held(), steps)
        self._forecast.observe(routes, top_k, steps)
        if self._paged and self._steps - self._saved_at >= _STEPS_PER_SAVE:
            self._saved_at = self._steps
            lasting = self._forecast.lasting_routes()
            for index, paged in self._paged.items():
                paged.score_gpus_experts(lasting[index])

    def _move(self, decides: bool) -> None:
        """Map the experts that have arrived to their slots. If it `decides`, evict others and start new uploads."""
        waiting = self._started - 1 - self._uploads.last_arrived() if self._under_way else 0
        arrived = [self._end_upload() for _ in range(len(self._under_way) - waiting)]
        self._has_stopped = True  # if this fails, the device's maps agree with its slots, but perhaps not with ours
        evictions, uploads = self._decide() if decides else ([], [])
        if arrived or evictions:
            self._uploads.remap(arrived + evictions)
        self._has_stopped = False
        for index, _, slot in arrived:
            self._is_open[index, slot] = True
            self.swaps += 1
            self._recent_failures = 0
        if uploads:
            self._uploads.start(uploads, self._started - len(uploads))

    def _decide(self) -> tuple[list[SlotChange], list[SlotChange]]:
        """Return the experts to evict, and those to upload."""
        self._observe()
        evictions = []
        uploads = []
        for index, expert, slot in policy.propose(self._forecast.rates(), self._slots, self._is_open, self._costs):
            has_room = self._bytes_under_way + self._traffic[index] <= BYTES_UNDER_WAY and not self._recent_failures
            if (self._under_way and not has_room) or self._ledger.allows_none:
                break
            evicted = int(self._slots[index, slot])
            if not self._ledger.allows(index, expert, evicted):
                continue
            if not self._layers[index].on_host.hold(expert):
                continue  # it is on disk, and its next route will bring it to RAM
            if evicted != VACANT:
                evictions.append(SlotChange(index, evicted, NO_SLOT))
            uploads.append(SlotChange(index, expert, slot))
            self._begin_upload(uploads[-1])
        return evictions, uploads

    def _begin_upload(self, upload: SlotChange) -> None:
        self._under_way.append(upload)
        self._started += 1
        self._ledger.spend(self._costs[upload.layer])
        self._bytes_under_way += self._traffic[upload.layer]
        self._slots[upload.layer, upload.slot] = upload.expert
        self._is_open[upload.layer, upload.slot] = False

    def _end_upload(self) -> SlotChange:
        upload = self._under_way.popleft()
        self._layers[upload.layer].on_host.release(upload.expert)
        self._bytes_under_way -= self._traffic[upload.layer]
        return upload

    def _give_up(self, error: PluginError) -> None:
        """Abandon the uploads that are under way. Their slots stay vacant until later ones fill them."""
        while self._under_way:
            index, _, slot = self._end_upload()
            self._slots[index, slot] = VACANT
            self._is_open[index, slot] = True
        self.failures += 1
        self._recent_failures += 1
        self._has_stopped |= self._recent_failures == _FAILURES_IN_A_ROW
        log.warning("experts stay where they are%s, because %s", " from now on" if self._has_stopped else "", error)

    def worth_keeping(self, index: int, routes: np.ndarray) -> list[tuple[int, int]]:
        """Return the experts of a layer that should stay on the GPU if this prompt streams them, with their slots."""
        if self._has_stopped or not self._is_serving:
            return []
        rates = self._forecast.rates_after_prompt(index, routes, self._layers[index].top_k)
        row = slice(index, index + 1)
        is_open = self._is_open[row] & (self._slots[row] != VACANT)  # an abandoned copy may yet write to a vacant one
        swaps = policy.propose(rates, self._slots[row], is_open, self._eviction_costs[row])
        return [(swap.expert, swap.slot) for swap in swaps]

    def note_kept(self, index: int, expert: int, slot: int) -> None:
        """Record that a streamed expert has stayed in a slot."""
        self._slots[index, slot] = expert
        self.swaps += 1
        self.kept += 1


class _StreamedExpertChooser:
    """Lets a layer ask its mover which streamed experts to keep, without keeping the mover alive."""

    def __init__(self, mover: Mover, index: int) -> None:
        self._mover = weakref.ref(mover)
        self._index = index

    def worth_keeping(self, routes: np.ndarray) -> list[tuple[int, int]]:
        mover = self._mover()
        return mover.worth_keeping(self._index, routes) if mover else []

    def note_kept(self, expert: int, slot: int) -> None:
        mover = self._mover()
        if mover:
            mover.note_kept(self._index, expert, slot)


def _traffic(layer: GpuLayer) -> int:
    """Return the bytes of RAM traffic that uploading one of the layer's experts counts as."""
    return layer.upload_reads * max(layer.expert_bytes, len(layer.on_host.slices) * _LEAST_SLICE_BYTES)
