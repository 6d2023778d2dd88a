"""Takes over a worker's MoE layers."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping

import torch

from moe_plugin.backends.base import Layer, Options
from moe_plugin.backends.engine_gpu import EngineGpu
from moe_plugin.checkpoint import names
from moe_plugin.checkpoint.hub import published
from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.checkpoint.location import Location
from moe_plugin.serving.engine_device import EngineDevice
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.serving.layer_stages import DeclaredLayer, PlacedLayer
from moe_plugin.serving.loading.conversion import Conversion, NotFiniteError
from moe_plugin.serving.loading.dense_loader import DenseLoader
from moe_plugin.serving.loading.destinations import Destination, MemoryDestination, StoreDestination
from moe_plugin.serving.loading.placement import Placer
from moe_plugin.serving.loading.served_layer import ServedLayer
from moe_plugin.serving.loading.sources import Delivery, IncompleteLayerError, LayerSource, Sources
from moe_plugin.serving.loading.summary import log_summary
from moe_plugin.serving.store.layers import DoubtfulFetchError, StoredLayers
from moe_plugin.serving.store.paging import Paging
from moe_plugin.serving.telemetry.progress import Progress
from moe_plugin.util.errors import PluginError


class Loader:
    """Builds a worker's layers while its engine loads. Its methods are in the order in which the engine calls them.

    Each layer's weights come from a source and go to a destination, and the loader is the same for every kind of both.
    `dense` looks after all the other weights.
    """

    def __init__(
        self,
        settings: Settings,
        options: Options | None = None,
        engine: EngineDevice | None = None,
        location: Location | None = None,
    ) -> None:
        self._settings = settings
        self._options = options or settings.options()
        self._sources = Sources(settings.gguf, location)
        self.dense = DenseLoader(settings.dense, self._options, engine or EngineDevice(), self._sources)
        self._engine = self.dense.counted_by_engine()
        self._conversion = Conversion(settings, self._options, self._engine.draft_vram)
        self._placer = Placer(settings, self._engine)
        # A draft stays out of the store, since engines do not say which of a checkpoint's layers it has.
        self._for_drafts = MemoryDestination(settings, self._options, self._engine, self._placer)
        self._for_model = self._open_store(location) or self._for_drafts
        self._progress: Progress | None = None
        self._has_every_expert = False  # of the model that the engine has declared last

        self.layers: list[ServedLayer] = []
        self.after_reading = contextlib.ExitStack()  # what to free once the engine has read its checkpoint
        # These go by a layer's number, which is its index in `layers`.
        self.placed: dict[int, PlacedLayer] = {}
        self._unplaced: dict[int, DeclaredLayer] = {}
        self._unfinished: dict[int, LayerSource] = {}
        self._built: dict[int, Layer] = {}

    def _open_store(self, location: Location | None) -> Destination | None:
        settings = self._settings
        if not settings.store:
            return None
        assert location
        store = StoredLayers(settings.store, settings.quantize, location, self._sources.gguf_parts)
        paging = Paging(settings.ram, self._options, self._engine, settings.store)
        return StoreDestination(store, paging, self._options, self._placer)

    def _destination_of(self, shard: LayerShard) -> Destination:
        return self._for_drafts if shard.is_draft else self._for_model

    def reads_gguf(self, shard: LayerShard) -> bool:
        """Return whether a layer will come from a GGUF file, so that the checkpoint's format does not matter."""
        return self._sources.reads_gguf(shard)

    def declare(self, shard: LayerShard, tensors: Mapping[str, torch.Tensor]) -> ServedLayer:
        """Take on a layer. It gets a stand-in, in `parameters`, for each of these meta tensors."""
        number = len(self.layers)
        source = self._sources.of(shard)
        declared = self._conversion.declare(number, shard, source.preview)
        declared, source = self._destination_of(shard).add(declared, source)
        parameters = source.parameters(tensors, functools.partial(self._pack, number))
        self.layers.append(ServedLayer(declared, parameters, source.is_checkpoint, self._built))
        self._unplaced[number] = declared
        self._unfinished[number] = source
        return self.layers[number]

    def require_layers(self, model: str) -> None:
        """Raise unless the model of that name has declared a layer."""
        if not self.layers:
            raise PluginError(
                f"moe-plugin: {model} has no MoE layer that the plugin can take over. "
                "Choose a Mixture-of-Experts model, or drop --moe-placement."
            )

    def note_model(self, model: torch.nn.Module) -> None:
        """Note whether a model that the engine has declared has left any routed experts to the engine."""
        self._has_every_expert = not any(names.is_surely_routed(name) for name, _ in model.named_parameters())

    def prepare(self, dense_bytes: int = 0) -> None:
        """Place the declared layers, and raise whatever would stop the server, before the checkpoint is read.

        `dense_bytes` is the RAM that the engine's own weights will take.
        """
        layers = list(self._unplaced.values())
        if not layers:
            return
        every_layer = [*layers, *(layer.declared for layer in self.placed.values())]
        if self._settings.quantize and not any(layer.is_quantizable for layer in every_layer):
            raise PluginError(
                "moe-plugin: --moe-quantize takes 16-bit experts, and these are already quantized. Drop the flag."
            )
        self._note_placed(self._destination_of(layers[0].shard).place(layers, dense_bytes + self.dense.ram_bytes))
        unread = [layer.source_bytes for layer in layers if not layer.is_in_store]
        self._progress = Progress(len(unread), sum(unread)) if unread else None

    def _note_placed(self, layers: list[PlacedLayer]) -> None:
        self.placed |= {layer.declared.number: layer for layer in layers}
        self._unplaced.clear()

    def _place_the_rest(self) -> None:
        """Place layers that were not prepared. Some of the engines' loaders do not say when a model is declared."""
        if self._unplaced:
            self._note_placed(self._placer.place(list(self._unplaced.values())))

    def layers_to_read(self) -> frozenset[int] | None:
        """Return the numbers of the few layers whose experts must come from the checkpoint, a draft's apart.

        None means that the whole checkpoint is needed.
        """
        if not self._has_every_expert:
            return None
        return frozenset() if self._sources.gguf_parts else self._for_model.layers_to_fetch()

    def _pack(self, number: int, delivery: Delivery) -> None:
        """Pack the weights that a source has delivered."""
        self._place_the_rest()
        definition = self._conversion.apply(self.placed[number], delivery.definition)
        layer = self._conversion.fitted_to(self.placed[number], definition)
        self.placed[number] = layer
        self._sources.make_room(self._options.cores, layer.host_bytes, layer.declared.source_bytes)
        converted = dataclasses.replace(delivery, definition=definition)
        with self._explaining_bad_weights(self._unfinished[number]):
            built = self._destination_of(layer.declared.shard).put(layer, converted)
        if built:
            self._built[number] = built
        if self._progress:
            self._progress.add_layer(layer.declared.source_bytes)

    def complete(self) -> None:
        """Build every layer, now that the engine has read its checkpoint. Raise if any lacks a tensor."""
        self.dense.finish()
        for number, source in self._unfinished.items():
            source.check(self.layers[number].router)
            with self._explaining_bad_weights(source):
                source.finish(functools.partial(self._pack, number))
        self._unfinished.clear()
        self._sources.release()
        self.after_reading.close()
        self._place_the_rest()
        unbuilt = (layer for number, layer in self.placed.items() if number not in self._built)
        self._sources.make_room(self._options.cores, sum(layer.host_bytes for layer in unbuilt))
        self._built.update(self._for_model.complete(self.placed))

    def report(self) -> None:
        """Complete the loading, and log what was loaded."""
        self.complete()
        self.dense.report()
        if not self.layers:
            return
        backend = self._placer.backend
        log_summary(backend, list(self.placed.values()), [layer.experts for layer in self.layers])
        if isinstance(backend, EngineGpu):
            backend.finish_loading()

    @contextlib.contextmanager
    def _explaining_bad_weights(self, source: LayerSource) -> Iterator[None]:
        """Turn a fault of the weights into the user's error, and keep nothing of a checkpoint that has one."""
        try:
            yield
        except DoubtfulFetchError:
            self.after_reading.close()
            raise
        except IncompleteLayerError as error:
            self._keep_nothing()
            raise PluginError(str(error)) from None
        except NotFiniteError as error:
            self._keep_nothing()
            raise PluginError(f"moe-plugin: {error} {published.explain_bad_weights(source.files())}") from None

    def _keep_nothing(self) -> None:
        """Remove what this start has packed or fetched of a faulty checkpoint, whose other layers may be wrong too."""
        self._for_model.withdraw()
        self.after_reading.close()
