"""Takes over a worker's MoE layers. It reads in the order in which things happen:

`declare` for each layer, `prepare` once the model is declared, `_build` the moment that a layer's tensors are whole,
`complete` once the engine has read its checkpoint, and `report`. With a store, `_build` only writes the layer, or is
not needed at all, and `complete` builds every layer from its file.
"""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from moe_plugin.backends.base import Options, Split
from moe_plugin.backends.building import pack_and_build
from moe_plugin.backends.cpu.selection import configure
from moe_plugin.backends.packing.quantize import quantize
from moe_plugin.checkpoint import tensor_names, weight_files
from moe_plugin.checkpoint.dialects.base import Dialect
from moe_plugin.checkpoint.experts import CheckpointExperts
from moe_plugin.checkpoint.gguf.experts import GgufExperts
from moe_plugin.checkpoint.gguf.pairing import Pairing
from moe_plugin.checkpoint.gguf.source import open_file
from moe_plugin.checkpoint.hub import published
from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.checkpoint.location import Location
from moe_plugin.checkpoint.routed_names import is_routed
from moe_plugin.core import quantizing
from moe_plugin.core.finite import part_not_finite
from moe_plugin.core.formats import Format
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.core.weight import ExpertMatrix, Weight
from moe_plugin.host.memory import require_memory
from moe_plugin.serving.engine_device import EngineDevice
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.serving.loading import recoding
from moe_plugin.serving.loading.collector import Collector, Spare
from moe_plugin.serving.loading.placement import Placer
from moe_plugin.serving.loading.stand_in import discarding
from moe_plugin.serving.served_layer import ServedLayer
from moe_plugin.serving.store.layers import DoubtfulFetchError, StoredLayers
from moe_plugin.serving.store.paging import Paging
from moe_plugin.serving.telemetry.progress import Progress
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import format_bytes, log


class _NotFiniteError(Exception):
    """Its text says which number."""


class Loader:
    def __init__(
        self,
        settings: Settings,
        options: Options | None = None,
        engine: EngineDevice | None = None,
        location: Location | None = None,
    ) -> None:
        self._settings, self._options = settings, options or settings.options()
        self._engine = engine or EngineDevice()
        self._placer = Placer(settings, self._engine)
        self._gguf = open_file(settings.gguf) if settings.gguf else None
        self._pairing = Pairing(self._gguf, location) if self._gguf else None
        self._store: StoredLayers | None = None
        if settings.store:
            assert location
            parts = self._gguf.parts if self._gguf else ()
            self._store = StoredLayers(settings.store, settings.quantize, location, parts)
        self._paging = Paging(settings.ram, self._options, self._engine, settings.store)
        self.layers: list[ServedLayer] = []
        self._unbuilt: dict[ServedLayer, Callable[[], LayerDefinition]] = {}  # with what `complete` would build from
        self._spare: Spare = {}
        self._location = location
        self.after_reading = contextlib.ExitStack()  # what to free once the engine has read its checkpoint
        self._progress: Progress | None = None
        self._has_every_expert = False  # of the model that the engine has declared last

    def reads_gguf(self, shard: LayerShard) -> bool:
        return self._gguf is not None and not shard.is_draft

    def meet(self, model: torch.nn.Module) -> None:
        """Called with each model once it is declared."""
        self._has_every_expert = not any(is_routed(name) for name, _ in model.named_parameters())

    def layers_to_read(self) -> frozenset[int] | None:
        """Return the numbers of the few layers whose experts must come from the checkpoint, a draft's apart.

        None means that the whole checkpoint is needed.
        """
        if not self._has_every_expert:
            return None
        if self._settings.gguf:
            return frozenset()
        if not (self._store and self._store.can_be_mended()):
            return None
        lacking = [layer for layer in self.layers if layer.is_stored and not layer.file]
        numbers = {tensor_names.layer(layer.shard.name) for layer in lacking}
        return None if None in numbers else frozenset(number for number in numbers if number is not None)

    def declare(self, shard: LayerShard, declared: Mapping[str, torch.Tensor]) -> ServedLayer:
        """Take on a layer. It gets a stand-in, in `parameters`, for each of the meta tensors in `declared`."""
        if self._gguf and self.reads_gguf(shard):
            return self._declare_from_gguf(GgufExperts(shard, self._gguf), shard, declared)
        (stored := CheckpointExperts(shard)).check()
        layer = self._add(shard, stored.read(stored.needed), list(stored.dialects.values()))
        if layer.file:
            layer.parameters = {name: discarding(each) for name, each in declared.items() if not shard.is_dummy}
            return layer
        if shard.is_dummy:  # such loaders fill parameters in ways that a stand-in cannot follow, so they get none
            self._unbuilt[layer] = stored.made_up
            return layer

        def build(whole: dict[str, torch.Tensor]) -> None:
            self._build(layer, stored.read(whole), collector.has_rounded)

        collector = Collector(shard.name, stored.needed, build, self._spare)
        for name, tensor in declared.items():
            layer.parameters[name] = collector.stand_in(name) if name in stored.needed else discarding(tensor)

        def refuse() -> LayerDefinition:
            self._keep_nothing()
            raise stored.missing(*collector.unwritten())

        self._unbuilt[layer] = refuse
        return layer

    def _declare_from_gguf(
        self, stored: GgufExperts, shard: LayerShard, declared: Mapping[str, torch.Tensor]
    ) -> ServedLayer:
        layer = self._add(shard, stored.definition)
        layer.parameters = {name: discarding(tensor) for name, tensor in declared.items() if not shard.is_dummy}

        def read() -> LayerDefinition:
            if self._pairing and not shard.is_dummy:
                self._pairing.check(stored.layer, layer.router, shard.quantization)
                stored.take_over_scale(layer.routers_scale)
            return stored.definition

        self._unbuilt[layer] = read
        return layer

    def _add(self, shard: LayerShard, source: LayerDefinition, dialects: Sequence[Dialect] = ()) -> ServedLayer:
        """Compiles and checks the CPU's kernels, and looks in the store, before any weight is read."""
        is_quantizable = all(weight._format.name in quantizing.SOURCE_FORMATS for weight in source.weights)
        _, intermediate, width = source.up._shape
        if self._settings.quantize and is_quantizable and (width % quantizing.GROUP or intermediate % quantizing.GROUP):
            raise PluginError(
                f"moe-plugin: --moe-quantize needs sizes that are multiples of {quantizing.GROUP}, but {shard.name} "
                f"is {width} x {intermediate} on this rank. Drop the flag, or change the tensor parallel size."
            )
        config = configure(self._quantized(source, is_quantizable, quantizing.preview), self._options)
        config = recoding.recoded(config) if self._settings.recode == "on" else config
        self.layers.append(layer := ServedLayer(shard, config, source.source_bytes, is_quantizable))
        if self._store and not shard.is_draft:  # engines do not say which of a checkpoint's layers a draft has
            layer.is_stored = True
            self._store.find(layer, source, dialects)
        return layer

    def _quantized(
        self, source: LayerDefinition, may: bool, convert: Callable[[Weight, str], Weight]
    ) -> LayerDefinition:
        if not (may and (format := self._settings.quantize)):
            return source
        gate, up, down = (
            source.gate and convert(source.gate, format),
            convert(source.up, format),
            convert(source.down, format),
        )
        return dataclasses.replace(source, gate=gate, up=up, down=down)

    def require_layers(self, model: str) -> None:
        if not self.layers:
            raise PluginError(
                f"moe-plugin: {model} has no MoE layer that the plugin can take over. "
                "Choose a Mixture-of-Experts model, or drop --moe-placement."
            )

    def prepare(self, dense_bytes: int = 0) -> None:
        """Places the layers, and finds whatever would stop the server, before the checkpoint is read.

        `dense_bytes` is the RAM that the engine's own weights will take.
        """
        if not (pending := [layer for layer in self.layers if not hasattr(layer, "experts")]):
            return
        is_quantizable = any(layer.is_quantizable for layer in self.layers)
        if self._settings.quantize and not is_quantizable:
            raise PluginError(
                "moe-plugin: --moe-quantize takes 16-bit experts, and these are already quantized. Drop the flag."
            )
        if self._store and pending[0].is_stored:
            self._prepare_store(self._store, pending, dense_bytes)
        else:
            if self._settings.recode == "auto" and not self._placer.backend.is_gpu:
                unplaced = [layer for layer in pending if not layer.builder]
                recoding.recode_if_it_pays(unplaced, lambda: dense_bytes + sum(self._engine.ram_needs().values()))
            self._placer.place(self.layers)
            self._require_room_for_all(pending, can_shrink=is_quantizable and self._settings.quantize != "int4")
        if unread := [layer for layer in pending if not layer.file]:
            self._progress = Progress(len(unread), sum(layer.source_bytes for layer in unread))

    def _prepare_store(self, store: StoredLayers, pending: list[ServedLayer], dense_bytes: int) -> None:
        share = min(self._paging.limit(pending, dense_bytes) / sum(layer.packed_bytes for layer in pending), 1)
        for layer in pending:
            layer.ram_share = share  # since what is pinned takes some VRAM
        self._placer.place(self.layers)
        self._paging.limit(pending, dense_bytes)  # again, now that the GPU's buffers have their RAM
        self._paging.check(pending)
        if collected := [
            layer.source_bytes for layer in pending if not (layer.file or self._gguf or layer.shard.is_dummy)
        ]:
            require_memory(max(collected) * self._options.ranks_on_host, "moe-plugin: the tensors of one layer")
        store.prepare()

    def _require_room_for_all(self, pending: list[ServedLayer], can_shrink: bool) -> None:
        remedies = ["add --moe-quantize int4" if can_shrink else "use a checkpoint with fewer bits a weight"]
        remedies += ["drop --moe-recode on"] * (self._settings.recode == "on")
        remedies += ["add --moe-store DIR, which keeps what does not fit on disk"] * (not self._store)
        if any(layer.builder and layer.builder.split is Split.ADAPTING and layer.gpu_experts for layer in pending):
            remedies.append("add --moe-adapt off, with which the GPU's experts take no RAM")
        peak = sum(layer.host_bytes for layer in pending) + max(
            layer.source_bytes + layer.packed_bytes - layer.host_bytes for layer in pending
        )
        require_memory(
            peak * self._options.ranks_on_host,
            f"moe-plugin: the experts of {len(pending)} layers",
            " or ".join(remedies),
        )

    def _build(self, layer: ServedLayer, source: LayerDefinition, was_rounded: bool = False) -> None:
        self._placer.place(self.layers)  # for loaders that do not say when the model is declared
        assert layer.builder
        definition = self._quantized(source, layer.is_quantizable, functools.partial(quantize, config=layer.config))
        definition = dataclasses.replace(definition, inspect=functools.partial(_require_finite, layer.shard))
        if any(each and each.is_recoded for each in layer.config.encodings):
            definition = definition.recoded()
        if definition.encodings != layer.config.encodings:  # scales keep the checkpoint's type, not the declared one
            layer.config = configure(definition, self._options)
            layer.builder = layer.builder.backend.prepare(layer.config, layer.builder.split)
        with self._explaining_bad_weights(layer):
            if self._store and layer.is_stored:
                self._store.write(layer, definition, was_rounded)
            else:
                require_memory(definition.source_bytes, f"moe-plugin: the experts of {layer.shard.name}")
                layer.experts = pack_and_build(layer.builder, definition, range(layer.gpu_experts))
        del self._unbuilt[layer]
        if self._progress:
            self._progress.add_layer(layer.source_bytes)

    @contextlib.contextmanager
    def _explaining_bad_weights(self, layer: ServedLayer) -> Iterator[None]:
        """Turn a number that is not finite into an error that says whether the download is to blame."""
        try:
            yield
        except DoubtfulFetchError:
            self.after_reading.close()
            raise
        except _NotFiniteError as error:
            self._keep_nothing()
            if self._gguf and self.reads_gguf(layer.shard):
                files = list(self._gguf.parts)
            else:
                checkpoint = weight_files.find(self._location.folders() if self._location else [])
                files = weight_files.holding_layer(checkpoint, tensor_names.layer(layer.shard.name))
            raise PluginError(f"moe-plugin: {error} {published.explain_bad_weights(files)}") from None

    def _keep_nothing(self) -> None:
        """Remove what this start has packed or fetched of a faulty checkpoint, whose other layers may be wrong too."""
        if self._store:
            self._store.withdraw()
        self.after_reading.close()

    def complete(self) -> None:
        """Reads the GGUF file if there is one, and raises unless every expert tensor has been loaded."""
        for layer in list(self._unbuilt):
            source = self._unbuilt[layer]()
            if not layer.file:
                self._build(layer, source)
        self._unbuilt.clear()
        self._gguf = self._pairing = None  # unmaps it
        self._spare.clear()
        self.after_reading.close()
        if self._store and (stored := self._store.complete()):
            self._placer.place(self.layers)
            self._paging.build(stored)

    def report(self) -> None:
        self.complete()
        if not self.layers:
            return
        kernels = Counter(layer.experts.kernel for layer in self.layers)
        log.info(
            "took over %d MoE layers of %d experts: format %s, kernel %s, %d threads, %s of RAM",
            len(self.layers),
            len(self.layers[0].shard.expert_ids),
            ", ".join(dict.fromkeys(name for kernel in kernels for name in kernel.split("/")[0].split("+"))),
            ", ".join(kernel if len(kernels) == 1 else f"{kernel} ({count})" for kernel, count in kernels.items()),
            self._placer.backend.options_on_host(self._options).thread_count,
            format_bytes(sum(layer.experts.host_bytes for layer in self.layers)),
        )
        if (gpu := self._placer.backend).is_gpu and (builder := self.layers[0].builder):
            log.info(
                "%s holds %d of %d experts, in %s%s",
                gpu.name,
                sum(layer.gpu_experts for layer in self.layers),
                sum(len(layer.shard.expert_ids) for layer in self.layers),
                format_bytes(sum(layer.experts.device_bytes for layer in self.layers)),
                f"; {remark}" if (remark := builder.describe_measurements()) else "",
            )
        self._placer.backend.finish_loading()


def _require_finite(shard: LayerShard, projection: str, expert: int, format: Format, matrix: ExpertMatrix) -> None:
    """One such number makes every logit NaN, and engines then answer with the same token for ever."""
    if part := part_not_finite(format, matrix):
        raise _NotFiniteError(
            f"the {projection} projection of expert {shard.expert_ids[expert]} of {shard.name} has a {part} that is "
            "NaN or infinite."
        )
