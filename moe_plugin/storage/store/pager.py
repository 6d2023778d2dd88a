"""Stored experts in RAM: slots for some or all of them, which native threads fill from the layers' files."""

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from moe_plugin.host.cores import allowed_cpus
from moe_plugin.jit.c_api import array
from moe_plugin.storage.layout import PAGE_BYTES, ExpertLayout
from moe_plugin.storage.packed import PackedExperts
from moe_plugin.storage.pages import Pages
from moe_plugin.storage.store import entry, native
from moe_plugin.storage.store.budget import Slots
from moe_plugin.storage.store.layer_file import LayerFile
from moe_plugin.util import forks
from moe_plugin.util.errors import PluginError

READERS = 8
PIECE_BYTES = 1 << 20
PATIENCE_SECONDS = 30.0  # less than a GPU waits for the CPU, so that the error names the drive
READ = ctypes.cast(ctypes.CDLL(None).pread, ctypes.c_void_p).value

_stuck: list[object] = []  # the memory of pagers whose reads never ended, and may yet write to it

Nodes = Mapping[int | None, int]  # how many cores use each NUMA node's memory


@dataclass(frozen=True)
class _Shape:
    """How a layer's records are cut into slices."""

    slot_bytes: Sequence[int]  # by slice
    moves: Sequence[tuple[int, int, int, int]] = ()


class _Banks:
    """The memory of some slots, with a bank on each NUMA node."""

    def __init__(self, slots: int, slot_bytes: Sequence[int], nodes: Iterable[int | None]) -> None:
        self.pages = [Pages(slots * size, node) for size, node in zip(slot_bytes, nodes, strict=True)]
        fields = ((pages.address, size) for pages, size in zip(self.pages, slot_bytes, strict=True))
        self.native = array(native.api().Bank, fields)


class Pager:
    """Reads the experts of one model's layers into their slots. The layers are given in the order in which they run."""

    def __init__(self, files: Sequence[LayerFile], shapes: Sequence[_Shape], slots: Slots, nodes: Nodes) -> None:
        api = native.api()
        self.files = files
        self.slots = slots
        self.banks = [
            _Banks(count, shape.slot_bytes, nodes) for count, shape in zip(slots.by_layer, shapes, strict=True)
        ]
        # By layer, slice and expert: its address, while it is held.
        self.starts = [(ctypes.c_char_p * file.experts * len(nodes))() for file in files]
        widest = [max(sizes) for sizes in zip(*(shape.slot_bytes for shape in shapes), strict=True)]
        self._ring = _Banks(slots.ring, widest, nodes)
        buffers = Pages(READERS * PIECE_BYTES)
        self.saved = list(map(entry.read_scores, files))
        cpus = allowed_cpus()
        layers = [
            api.LayerCacheSpec(_native_file(file, shape), banks.native, count, starts[0], scores.ctypes.data)
            for file, shape, banks, count, starts, scores in zip(
                files, shapes, self.banks, slots.by_layer, self.starts, self.saved, strict=True
            )
        ]
        spec = api.PagerSpec(
            layers=array(api.LayerCacheSpec, layers),
            layer_count=len(files),
            slices=len(nodes),
            ring=self._ring.native,
            ring_slots=slots.ring,
            readers=READERS,
            piece_bytes=PIECE_BYTES,
            buffers=buffers.address,
            cpus=array(ctypes.c_int32, cpus),
            cpu_count=len(cpus),
            patience_seconds=PATIENCE_SECONDS,
        )
        self.handle = ctypes.c_void_p()
        self.caches = (ctypes.c_void_p * len(files))()
        api.moe_store_create_pager(spec, self.handle, self.caches)
        in_use = (spec, layers, files, self.banks, self.starts, self._ring, buffers)
        forks.free_with(self, _destroy, api, self.handle, in_use)

    @property
    def pages(self) -> list[Pages]:
        return [pages for banks in (*self.banks, self._ring) for pages in banks.pages]

    def start_filling(self, on_gpu: Sequence[Sequence[int]]) -> None:
        """Begin to fill free slots in the background.

        Every layer gets its hottest expert before any gets its next. Those that the GPU holds come last.
        """
        order: list[tuple[int, int, int]] = []
        for layer, (scores, count) in enumerate(zip(self.saved, self.slots.by_layer, strict=True)):
            worth = np.where(np.isin(np.arange(len(scores)), on_gpu[layer]), -1, scores)
            hottest = np.argsort(-worth, stable=True)[:count]
            order += [(rank, layer, int(expert)) for rank, expert in enumerate(hottest)]
        experts = array(native.api().ExpertOfLayer, ((layer, expert) for _, layer, expert in sorted(order)))
        native.api().moe_store_start_filling(self.handle, experts, len(experts))

    def is_reading(self) -> bool:
        is_busy = ctypes.c_bool()
        native.api().moe_store_is_busy(self.handle, is_busy)
        return is_busy.value

    def problem(self) -> str | None:
        """Return the first failure of a read that no call was waiting for, if there was one."""
        try:
            native.api().moe_store_check_background(self.handle)
        except PluginError as error:
            return str(error)
        return None

    def save_scores(self) -> None:
        """Write the scores of the layers in which they have changed."""
        for layer, file in enumerate(self.files):
            scores = np.empty(file.experts, np.float32)
            native.api().moe_store_read_scores(self.handle, layer, scores.ctypes.data)
            if not np.array_equal(scores, self.saved[layer]):
                entry.save_scores(file, scores)
                self.saved[layer] = scores

    def fetch(self, layer: int, experts: Iterable[int]) -> None:
        """Read and check these experts, and wait until that is done. They stay in RAM as far as slots are free."""
        routes = np.isin(np.arange(self.files[layer].experts), list(experts)).astype(np.int32)
        native.api().moe_store_fetch(self.caches[layer], np.ctypeslib.as_ctypes(routes), len(routes))


class PagedExperts(PackedExperts):
    """All of a layer's experts, each known by its own number, of which `slots` can be in RAM at a time."""

    def __init__(self, pager: Pager, layer: int, layout: ExpertLayout, nodes: Nodes) -> None:
        super().__init__(layout, (), nodes)
        self.pager = pager
        self._layer = layer
        self.file = pager.files[layer]
        self.experts = tuple(range(self.file.experts))
        self.slots = pager.slots.by_layer[layer]
        self.banks = pager.banks[layer].pages
        self.cache = pager.caches[layer]
        self.starts = list(pager.starts[layer])
        self.saved_scores = pager.saved[layer]

    def hold(self, expert: int) -> bool:
        """Keep an expert in RAM until `release`, if it is there now. Return whether it is."""
        is_held = ctypes.c_bool()
        native.api().moe_store_hold(self.cache, expert, is_held)
        return is_held.value

    def release(self, expert: int) -> None:
        native.api().moe_store_release(self.cache, expert)

    def note_on_gpu(self, expert: int, is_on_gpu: bool) -> None:
        native.api().moe_store_set_on_gpu(self.pager.handle, self._layer, expert, is_on_gpu)

    def score_gpus_experts(self, routes: np.ndarray) -> None:
        """Set the scores of the GPU's experts from each expert's routes per token.

        The pager never sees those routes, and the next start should know of them.
        """
        floats = routes.astype(np.float32)
        native.api().moe_store_score_gpus_experts(self.pager.handle, self._layer, floats.ctypes.data)

    def disk_usage(self) -> dict[str, int]:
        usage = self._native_usage()
        return {
            "disk_bytes": usage.read_bytes,
            "disk_nanoseconds": usage.waited_nanoseconds,
            "missed_routes": usage.missed_routes,
        }

    def filled_bytes(self) -> int:
        return self._native_usage().filled_slots * self.expert_bytes

    def _native_usage(self) -> Any:
        usage = native.api().DiskUsage()
        native.api().moe_store_read_usage(self.pager.handle, self._layer, usage)
        return usage


def page(files: Sequence[LayerFile], layouts: Sequence[ExpertLayout], slots: Slots, nodes: Nodes) -> list[PagedExperts]:
    """Return the experts of each layer, all served by one new pager."""
    shares = list(nodes.values())
    shapes = [_Shape(layout.slot_bytes(shares), layout.moves(shares) if len(shares) > 1 else ()) for layout in layouts]
    pager = Pager(files, shapes, slots, nodes)
    return [PagedExperts(pager, layer, layout, nodes) for layer, layout in enumerate(layouts)]


def check(file: LayerFile) -> None:
    """Read every expert, and raise PluginError if one fails. The file is removed if reading again shows it damaged."""
    slots = Slots([0], ring=max(2 * READERS * PIECE_BYTES // file.record_bytes, 2))
    Pager([file], [_Shape([file.record_bytes])], slots, {None: 1}).fetch(0, range(file.experts))


def _native_file(file: LayerFile, shape: _Shape) -> Any:
    return native.api().ExpertFile(
        descriptor=file.descriptor,
        path=bytes(file.path),
        read=READ,
        first_offset=PAGE_BYTES,
        record_bytes=file.record_bytes,
        experts=file.experts,
        checksums=array(ctypes.c_uint64, file.description.checksums),
        moves=array(native.api().Move, shape.moves),
        move_count=len(shape.moves),
    )


def _destroy(api: Any, handle: ctypes.c_void_p, in_use: object) -> None:
    """Destroy a native pager. If one of its reads is stuck, keep the memory that it uses."""
    is_destroyed = ctypes.c_bool()
    api.moe_store_destroy_pager(handle, is_destroyed)
    if not is_destroyed:
        _stuck.append(in_use)
