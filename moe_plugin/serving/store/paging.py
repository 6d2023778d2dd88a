"""Gives stored layers their share of RAM, builds them on it, and looks after their slots while the server runs."""

import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from moe_plugin.backends.base import Options, Split
from moe_plugin.backends.building import build_from_store
from moe_plugin.engines.workload import DRAFT
from moe_plugin.host import memory
from moe_plugin.serving.engine_device import EngineDevice
from moe_plugin.serving.served_layer import ServedLayer
from moe_plugin.storage.store import budget, drive, entry
from moe_plugin.storage.store.budget import Demand
from moe_plugin.storage.store.pager import Pager, page
from moe_plugin.util.amounts import parse_ram_budget
from moe_plugin.util.budget import Budget
from moe_plugin.util.errors import OutOfMemoryError, PluginError
from moe_plugin.util.log import format_bytes, log

SAVE_SECONDS, _POLL_SECONDS = 10.0, 0.2


class Paging:
    def __init__(self, setting: str, options: Options, engine: EngineDevice, store: Path | None) -> None:
        self._setting, self._amount, self._options, self._engine = setting, parse_ram_budget(setting), options, engine
        self._sums: Budget | None = None
        self._is_store_in_ram = bool(store and drive.is_in_ram(store))
        if self._is_store_in_ram:
            log.warning("%s is on a tmpfs, so the store takes RAM too. Put --moe-store on a drive.", store)

    def limit(self, layers: Sequence[ServedLayer], dense_bytes: int) -> int:
        """Measures, and returns this worker's RAM for experts. `dense_bytes` are the engine's, and not yet touched."""
        ranks = self._options.ranks_on_host
        if self._amount is None:
            shard, available = layers[0].shard, memory.available_bytes()
            routes, is_precise = self._options.batch_tokens * shard.top_k, self._options.precision == "precise"
            try:
                engine = {**self._engine.ram_needs()}
                engine[DRAFT] = engine.get(DRAFT, 0) + self._engine.draft_layers() * layers[-1].packed_bytes
            except ValueError as error:
                raise PluginError(
                    f"moe-plugin: --moe-ram auto cannot tell from the model's config what the engine will need: "
                    f"{error}. Give a size or a share instead."
                ) from error
            needs = {
                "dense weights": dense_bytes,
                **engine,
                "store on a tmpfs": self._unwritten_in_ram(layers),
                "scratch": budget.scratch_bytes(routes, shard.width, shard.intermediate, is_precise),
                "reserve": budget.reserve_bytes(available) // ranks,
            }
            self._sums = Budget(available // ranks, needs)
        return self._bytes(layers)

    def _unwritten_in_ram(self, layers: Sequence[ServedLayer]) -> int:
        """Return the RAM that the layers' files will yet take."""
        return sum(layer.bytes_in_store for layer in layers if not layer.file) if self._is_store_in_ram else 0

    def _bytes(self, layers: Sequence[ServedLayer]) -> int:
        if self._amount is None:
            assert self._sums
            return self._sums.left
        if self._amount.unit == "share":
            return int(self._amount.value * sum(layer.config.experts * _slot_bytes(layer) for layer in layers))
        return int(self._amount.value) // self._options.ranks_on_host

    def check(self, layers: Sequence[ServedLayer]) -> None:
        """Raises unless the layers, which have been placed, can run within the budget."""
        if not (demands := _demands(layers)):
            return
        size, least, ranks = self._bytes(layers), budget.least_bytes(demands), self._options.ranks_on_host
        if size < least:
            given = f"leaves {self._sums}" if self._sums else f"is {format_bytes(size * ranks)}"
            remedy = "Free memory, raise the container's limit or" if self._sums else "Raise it, or"
            raise OutOfMemoryError(
                f"moe-plugin: --moe-ram {self._setting} {given}, but the experts of one step need "
                f"{-(-least * ranks >> 20)} MiB. {remedy} use a checkpoint with fewer bits a weight."
            )
        if not self._sums:
            files = self._unwritten_in_ram(layers)
            taken = (min(size, budget.most_bytes(demands)) + files) * ranks
            what = f"the experts of --moe-ram {self._setting}{' and the store on a tmpfs' if files else ''}"
            memory.require_memory(taken, f"moe-plugin: {what}", "lower it")

    def build(self, layers: Sequence[ServedLayer]) -> None:
        """Waits only for the GPU's experts. The CPU's arrive in the background, or when they are needed."""
        if self._amount is None and self._sums is None:  # for loaders that do not say when the model is declared
            self.limit(layers, 0)
        self.check(layers)
        paged, on_host = [layer for layer in layers if layer.gpu_experts < layer.config.experts], {}
        if paged:
            slots = budget.divide(self._bytes(layers), _demands(paged))
            files, layouts = [layer.file for layer in paged if layer.file], [layer.config.layout for layer in paged]
            on_host = dict(zip(paged, page(files, layouts, slots, self._options.cores.by_node), strict=True))
        for layer in layers:
            assert layer.builder and layer.file
            layer.experts = build_from_store(layer.builder, layer.file, on_host.get(layer), _first_on_gpu(layer))
        if paged:
            self._start(on_host[paged[0]].pager, paged)

    def _start(self, pager: Pager, layers: Sequence[ServedLayer]) -> None:
        if self._sums:
            log.info("room for experts in RAM: %s", self._sums)
        log.info(
            "RAM has slots for %d of %d experts, and %d more for those that pass through, in %s",
            sum(pager.slots.by_layer),
            sum(layer.config.experts for layer in layers),
            pager.slots.ring,
            format_bytes(sum(pages.size for pages in pager.pages)),
        )
        if self._engine.takes_free_ram:
            for pages in pager.pages:
                pages.commit()
        pager.start_filling([layer.experts.device_experts for layer in layers])
        threading.Thread(target=_look_after, args=(weakref.ref(pager),), name="moe-plugin store", daemon=True).start()


def _first_on_gpu(layer: ServedLayer) -> Sequence[int]:
    """The hottest of the last run, unless the placement is fixed, when every start must give the same outputs."""
    assert layer.builder and layer.file
    if layer.builder.split is not Split.ADAPTING:
        return range(layer.gpu_experts)
    return sorted(np.argsort(-entry.read_scores(layer.file), stable=True)[: layer.gpu_experts].tolist())


def _slot_bytes(layer: ServedLayer) -> int:
    return sum(layer.config.layout.slot_bytes(list(layer.config.options.cores.by_node.values())))


def _demands(layers: Sequence[ServedLayer]) -> list[Demand]:
    demands = []
    for layer in layers:
        shard, experts = layer.shard, layer.config.experts
        if on_cpu := experts - layer.gpu_experts:
            most = experts if layer.builder and layer.builder.split is Split.ADAPTING else on_cpu
            for_a_token = -(-shard.top_k * experts // shard.total_experts)
            demands.append(Demand(_slot_bytes(layer), for_a_token, on_cpu, most, shard.is_routed_by_hash))
    return demands


def _look_after(reference: weakref.ref[Pager]) -> None:
    """Saves the scores now and then, since a worker is often ended with no warning. It keeps no layer alive."""
    started_at = saved_at = time.monotonic()
    is_filling, is_sound, can_save = True, True, True
    while pager := reference():
        if is_filling and not (is_filling := pager.is_reading()):
            log.info("the slots in RAM were filled in %.1f s", time.monotonic() - started_at)
        if is_sound and (problem := pager.problem()):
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
