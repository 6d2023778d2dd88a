"""Gives stored layers their share of RAM, builds them on it, and looks after their slots while the server runs."""

import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from moe_plugin.backends.base import Layer, Options
from moe_plugin.backends.building import build_from_store
from moe_plugin.engines.workload import DRAFT
from moe_plugin.host import memory
from moe_plugin.serving.engine_device import EngineDevice
from moe_plugin.serving.layer_stages import DeclaredLayer, PlacedLayer
from moe_plugin.storage.store import budget, drive, entry
from moe_plugin.storage.store.budget import Demand
from moe_plugin.storage.store.layer_file import LayerFile
from moe_plugin.storage.store.pager import PagedExperts, Pager, page
from moe_plugin.util.amounts import parse_ram_budget
from moe_plugin.util.budget import Budget
from moe_plugin.util.errors import OutOfMemoryError, PluginError
from moe_plugin.util.log import format_bytes, log
from moe_plugin.util.rounding import ceil_div

SAVE_SECONDS = 10.0
_POLL_SECONDS = 0.2


class Paging:
    """The RAM that `--moe-ram` gives a worker's stored layers."""

    def __init__(self, setting: str, options: Options, engine: EngineDevice, store: Path) -> None:
        self._setting = setting
        self._amount = parse_ram_budget(setting)  # None for `auto`
        self._options = options
        self._engine = engine
        self._sums: Budget | None = None  # what `auto` measured last
        self._is_store_in_ram = drive.is_in_ram(store)
        if self._is_store_in_ram:
            log.warning("%s is on a tmpfs, so the store takes RAM too. Put --moe-store on a drive.", store)

    def limit(self, layers: Sequence[DeclaredLayer], dense_bytes: int, unwritten_bytes: int) -> int:
        """Return this worker's RAM for experts, which with `auto` is measured anew.

        The engine's weights will yet take `dense_bytes`, and the store's files `unwritten_bytes`.
        """
        if self._amount is None:
            self._sums = self._measure(layers, dense_bytes, unwritten_bytes)
        return self._bytes(layers)

    def _measure(self, layers: Sequence[DeclaredLayer], dense_bytes: int, unwritten_bytes: int) -> Budget:
        """Return this worker's share of the free RAM, with all that it needs beside the experts."""
        ranks = self._options.ranks_on_host
        shard = layers[0].shard
        available = memory.available_bytes()
        try:
            engine = {**self._engine.ram_needs()}
            engine[DRAFT] = engine.get(DRAFT, 0) + self._engine.draft_layers() * layers[-1].packed_bytes
        except ValueError as error:
            raise PluginError(
                f"moe-plugin: --moe-ram auto cannot tell from the model's config what the engine will need: "
                f"{error}. Give a size or a share instead."
            ) from error
        routes = self._options.batch_tokens * shard.top_k
        is_precise = self._options.precision == "precise"
        needs = {
            "dense weights": dense_bytes,
            **engine,
            "store on a tmpfs": unwritten_bytes if self._is_store_in_ram else 0,
            "scratch": budget.scratch_bytes(routes, shard.width, shard.intermediate, is_precise),
            "reserve": budget.reserve_bytes(available) // ranks,
        }
        return Budget(available // ranks, needs)

    def _bytes(self, layers: Sequence[DeclaredLayer]) -> int:
        if self._amount is None:
            assert self._sums
            return self._sums.left
        if self._amount.unit == "share":
            return int(self._amount.value * sum(layer.config.experts * _slot_bytes(layer) for layer in layers))
        return int(self._amount.value) // self._options.ranks_on_host

    def check(self, layers: Sequence[PlacedLayer], unwritten_bytes: int) -> None:
        """Raise unless the layers can run within the limit."""
        demands = _demands(layers)
        if not demands:
            return
        size = self._bytes([layer.declared for layer in layers])
        least = budget.least_bytes(demands)
        ranks = self._options.ranks_on_host
        if size < least:
            given = f"leaves {self._sums}" if self._sums else f"is {format_bytes(size * ranks)}"
            remedy = "Free memory, raise the container's limit or" if self._sums else "Raise it, or"
            raise OutOfMemoryError(
                f"moe-plugin: --moe-ram {self._setting} {given}, but the experts of one step need "
                f"{ceil_div(least * ranks, 2**20)} MiB. {remedy} use a checkpoint with fewer bits a weight."
            )
        if not self._sums:
            files = unwritten_bytes if self._is_store_in_ram else 0
            taken = (min(size, budget.most_bytes(demands)) + files) * ranks
            what = f"the experts of --moe-ram {self._setting}{' and the store on a tmpfs' if files else ''}"
            memory.require_memory(taken, f"moe-plugin: {what}", "lower it")

    def build(self, layers: Sequence[PlacedLayer], files: Sequence[LayerFile]) -> list[Layer]:
        """Return the layers, built on their files.

        It waits only for the GPU's experts. The CPU's arrive in the background, or when they are needed.
        """
        declared = [layer.declared for layer in layers]
        if self._amount is None and self._sums is None:  # for loaders that do not say when the model is declared
            self.limit(declared, 0, 0)
        self.check(layers, 0)
        paged = [index for index, layer in enumerate(layers) if layer.gpu_experts < layer.config.experts]
        on_host: dict[int, PagedExperts] = {}
        if paged:
            slots = budget.divide(self._bytes(declared), _demands(layers))
            layouts = [layers[index].config.layout for index in paged]
            in_ram = page([files[index] for index in paged], layouts, slots, self._options.cores.by_node)
            on_host = dict(zip(paged, in_ram, strict=True))
        built = [
            build_from_store(layer.builder, file, on_host.get(index), _first_on_gpu(layer, file))
            for index, (layer, file) in enumerate(zip(layers, files, strict=True))
        ]
        if paged:
            self._start(on_host[paged[0]].pager, [built[index] for index in paged])
        return built

    def _start(self, pager: Pager, layers: Sequence[Layer]) -> None:
        if self._sums:
            log.info("room for experts in RAM: %s", self._sums)
        log.info(
            "RAM has slots for %d of %d experts, and %d more for those that pass through, in %s",
            sum(pager.slots.by_layer),
            sum(layer.experts for layer in layers),
            pager.slots.ring,
            format_bytes(sum(pages.size for pages in pager.pages)),
        )
        if self._engine.takes_free_ram:
            for pages in pager.pages:
                pages.commit()
        pager.start_filling([layer.device_experts for layer in layers])
        threading.Thread(target=_look_after, args=(weakref.ref(pager),), name="moe-plugin store", daemon=True).start()


def _first_on_gpu(layer: PlacedLayer, file: LayerFile) -> Sequence[int]:
    """Return the experts that the GPU starts with: the last run's hottest, unless the placement is fixed."""
    if not layer.adapts:  # every start must then give the same outputs
        return range(layer.gpu_experts)
    hottest_first = np.argsort(-entry.read_scores(file), stable=True)
    return sorted(hottest_first[: layer.gpu_experts].tolist())


def _slot_bytes(layer: DeclaredLayer) -> int:
    return sum(layer.config.layout.slot_bytes(list(layer.config.options.cores.by_node.values())))


def _demands(layers: Sequence[PlacedLayer]) -> list[Demand]:
    """Return the slots in RAM that each layer could use, but for layers that are whole on a GPU."""
    demands = []
    for layer in layers:
        shard = layer.declared.shard
        experts = layer.config.experts
        on_cpu = experts - layer.gpu_experts
        if on_cpu:
            most = experts if layer.adapts else on_cpu
            for_a_token = ceil_div(shard.top_k * experts, shard.total_experts)
            demands.append(Demand(_slot_bytes(layer.declared), for_a_token, on_cpu, most, shard.is_routed_by_hash))
    return demands


def _look_after(reference: weakref.ref[Pager]) -> None:
    """Log the pager's progress and faults, and save its scores, until it is freed.

    Scores are saved now and then, since a worker is often ended with no warning.
    """
    started_at = saved_at = time.monotonic()
    is_filling = is_sound = can_save = True
    while pager := reference():
        if is_filling and not pager.is_reading():
            is_filling = False
            log.info("the slots in RAM were filled in %.1f s", time.monotonic() - started_at)
        problem = pager.problem() if is_sound else None
        if problem:
            is_sound = False
            log.error("a request that needs the expert may fail: %s", problem)
        try:
            if can_save and time.monotonic() - saved_at >= SAVE_SECONDS:
                pager.save_scores()
                saved_at = time.monotonic()
        except OSError as error:
            can_save = False
            log.info(
                "the store cannot be written (%s), so the next start will not know the hot experts", error.strerror
            )
        del pager
        time.sleep(_POLL_SECONDS)
