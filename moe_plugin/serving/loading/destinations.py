"""Where a layer's packed experts go: straight into memory, or into the store, from which they are then paged."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from moe_plugin.backends.base import Layer, Options
from moe_plugin.backends.building import pack_and_build
from moe_plugin.host.memory import require_memory
from moe_plugin.serving.engine_device import EngineDevice
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.serving.layer_stages import DeclaredLayer, PlacedLayer
from moe_plugin.serving.loading import recoding
from moe_plugin.serving.loading.placement import Placer
from moe_plugin.serving.loading.sources import Delivery, LayerSource, StoreSource
from moe_plugin.serving.store.layers import StoredLayers
from moe_plugin.serving.store.paging import Paging


class Destination(ABC):
    """Takes layers through the loader's steps: `add`, `place`, `put` and `complete`."""

    @abstractmethod
    def add(self, layer: DeclaredLayer, source: LayerSource) -> tuple[DeclaredLayer, LayerSource]:
        """Take a layer on, and return it with the source that it still needs."""

    @abstractmethod
    def place(self, layers: Sequence[DeclaredLayer], dense_bytes: int) -> list[PlacedLayer]:
        """Place the layers, or raise if they would not fit. The engine's own weights will take `dense_bytes` of RAM."""

    @abstractmethod
    def put(self, layer: PlacedLayer, delivery: Delivery) -> Layer | None:
        """Pack a layer's weights, and return the layer if it is ready to run."""

    def complete(self, placed: Mapping[int, PlacedLayer]) -> dict[int, Layer]:
        """Return the layers that `put` has not, by number. Every source has finished by now."""
        return {}

    def layers_to_fetch(self) -> frozenset[int] | None:
        """Return the numbers of the checkpoint's layers whose experts are needed, or None for the whole checkpoint."""
        return None

    def withdraw(self) -> None:  # noqa: B027
        """Remove whatever would outlast this start, since the checkpoint has proved faulty."""


class MemoryDestination(Destination):
    """Packs each layer into RAM and VRAM as soon as its weights arrive."""

    def __init__(self, settings: Settings, options: Options, engine: EngineDevice, placer: Placer) -> None:
        self._settings = settings
        self._options = options
        self._engine = engine
        self._placer = placer

    def add(self, layer: DeclaredLayer, source: LayerSource) -> tuple[DeclaredLayer, LayerSource]:
        return layer, source

    def place(self, layers: Sequence[DeclaredLayer], dense_bytes: int) -> list[PlacedLayer]:
        if self._settings.recode == "auto" and not self._placer.backend.is_gpu:
            layers = recoding.recoded_if_it_pays(layers, lambda: dense_bytes + sum(self._engine.ram_needs().values()))
        placed = self._placer.place(layers)
        held = sum(layer.host_bytes for layer in placed)
        passing = max(layer.declared.source_bytes + layer.declared.packed_bytes - layer.host_bytes for layer in placed)
        needed = (held + passing) * self._options.ranks_on_host
        require_memory(needed, f"moe-plugin: the experts of {len(placed)} layers", self._remedies(placed))
        return placed

    def _remedies(self, layers: Sequence[PlacedLayer]) -> str:
        """Return what the user can do about a lack of RAM."""
        can_shrink = self._settings.quantize != "int4" and any(layer.declared.is_quantizable for layer in layers)
        remedies = ["add --moe-quantize int4" if can_shrink else "use a checkpoint with fewer bits a weight"]
        if self._settings.recode == "on":
            remedies.append("drop --moe-recode on")
        if not self._settings.store:
            remedies.append("add --moe-store DIR, which keeps what does not fit on disk")
        if any(layer.adapts and layer.gpu_experts for layer in layers):
            remedies.append("add --moe-adapt off, with which the GPU's experts take no RAM")
        return " or ".join(remedies)

    def put(self, layer: PlacedLayer, delivery: Delivery) -> Layer:
        definition = delivery.definition
        require_memory(definition.source_bytes, f"moe-plugin: the experts of {layer.declared.shard.name}")
        return pack_and_build(layer.builder, definition, range(layer.gpu_experts))


class StoreDestination(Destination):
    """Writes the layers that the store lacks, and then builds every layer from its file."""

    def __init__(self, store: StoredLayers, paging: Paging, options: Options, placer: Placer) -> None:
        self._store = store
        self._paging = paging
        self._options = options
        self._placer = placer
        self._most_held_bytes = 0  # of one layer's tensors, while they arrive

    def add(self, layer: DeclaredLayer, source: LayerSource) -> tuple[DeclaredLayer, LayerSource]:
        layer = self._store.find(layer, source.preview, source.dialects)
        if layer.is_in_store:
            return layer, StoreSource(source)
        if source.holds_tensors:
            self._most_held_bytes = max(self._most_held_bytes, layer.source_bytes)
        return layer, source

    def place(self, layers: Sequence[DeclaredLayer], dense_bytes: int) -> list[PlacedLayer]:
        unwritten = self._store.unwritten_bytes()
        ram = self._paging.limit(layers, dense_bytes, unwritten)
        share = min(ram / sum(layer.packed_bytes for layer in layers), 1)  # what is pinned takes some VRAM too
        placed = self._placer.place([dataclasses.replace(layer, ram_share=share) for layer in layers])
        self._paging.limit(layers, dense_bytes, unwritten)  # again, now that the GPU's buffers have their RAM
        self._paging.check(placed, unwritten)
        if self._most_held_bytes:
            require_memory(self._most_held_bytes * self._options.ranks_on_host, "moe-plugin: the tensors of one layer")
        self._store.prepare()
        return placed

    def put(self, layer: PlacedLayer, delivery: Delivery) -> None:
        self._store.write(layer.declared, delivery.definition, delivery.were_rounded)

    def complete(self, placed: Mapping[int, PlacedLayer]) -> dict[int, Layer]:
        files = self._store.complete()
        if not files:
            return {}
        numbers = sorted(files)
        built = self._paging.build([placed[number] for number in numbers], [files[number] for number in numbers])
        return dict(zip(numbers, built, strict=True))

    def layers_to_fetch(self) -> frozenset[int] | None:
        return self._store.layers_to_fetch()

    def withdraw(self) -> None:
        self._store.withdraw()
