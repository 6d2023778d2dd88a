"""Where a layer's weights come from: the engine's checkpoint, a GGUF file, random numbers or the store."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moe_plugin.checkpoint import names, weight_files
from moe_plugin.checkpoint.dialects.base import Dialect
from moe_plugin.checkpoint.experts import CheckpointExperts
from moe_plugin.checkpoint.gguf.experts import GgufExperts
from moe_plugin.checkpoint.gguf.file import GgufFile
from moe_plugin.checkpoint.gguf.pairing import Pairing
from moe_plugin.checkpoint.gguf.source import open_file
from moe_plugin.checkpoint.gguf.whole.weights import DenseWeights
from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.checkpoint.location import Location
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.host import page_cache
from moe_plugin.host.cores import Cores
from moe_plugin.serving.loading.collector import Collector, Spare
from moe_plugin.serving.loading.served_layer import Router
from moe_plugin.serving.named_tensors import Named
from moe_plugin.serving.stand_in import discarding
from moe_plugin.util.log import log

Tensors = Mapping[str, torch.Tensor]


class IncompleteLayerError(Exception):
    """The engine has read its checkpoint, and a layer still lacks something. The text says what."""


@dataclass(frozen=True)
class Delivery:
    """A layer's weights, which are valid only until they have been packed."""

    definition: LayerDefinition
    were_rounded: bool = False  # from fp32, to the type that the engine declared


Deliver = Callable[[Delivery], None]


class LayerSource(ABC):
    """The source of one layer. It delivers the weights at most once: while the engine reads, or in `finish`."""

    is_checkpoint = True  # its weights are those that the checkpoint describes
    holds_tensors = False  # it keeps the layer's tensors in RAM until the last has arrived

    def __init__(self, shard: LayerShard, preview: LayerDefinition, dialects: Sequence[Dialect] = ()) -> None:
        self.shard = shard
        self.preview = preview  # the shapes and formats, which may have no data
        self.dialects = dialects

    def parameters(self, declared: Tensors, deliver: Deliver) -> dict[str, torch.Tensor]:
        """Return a stand-in for each of the meta tensors that the engine's loader is to write to."""
        if self.shard.is_dummy:  # such loaders fill parameters in ways that a stand-in cannot follow
            return {}
        return {name: discarding(tensor) for name, tensor in declared.items()}

    def check(self, router: Router) -> None:  # noqa: B027
        """Raise unless the weights belong to the model that the engine has now loaded."""

    @abstractmethod
    def finish(self, deliver: Deliver) -> None:
        """Deliver the weights if that is still to be done. The engine has read its checkpoint by now."""

    def files(self) -> list[Path]:
        """Return the files that hold the weights, for an error that blames them."""
        return []


class CheckpointSource(LayerSource):
    """Takes the tensors that the engine's own loader reads, and delivers them when the last has arrived."""

    holds_tensors = True

    def __init__(self, shard: LayerShard, experts: CheckpointExperts, location: Location | None, spare: Spare) -> None:
        super().__init__(shard, experts.read(experts.needed), list(experts.dialects.values()))
        self._experts = experts
        self._location = location
        self._collector = Collector(shard.name, experts.needed, spare)

    def parameters(self, declared: Tensors, deliver: Deliver) -> dict[str, torch.Tensor]:
        def on_complete(tensors: dict[str, torch.Tensor]) -> None:
            deliver(Delivery(self._experts.read(tensors), self._collector.has_rounded))

        return {
            name: self._collector.stand_in(name, on_complete) if name in self._experts.needed else discarding(tensor)
            for name, tensor in declared.items()
        }

    def finish(self, deliver: Deliver) -> None:
        if not self._collector.is_complete:
            raise IncompleteLayerError(self._experts.missing(*self._collector.unwritten()))

    def files(self) -> list[Path]:
        checkpoint = weight_files.find(self._location.folders() if self._location else [])
        return weight_files.holding_layer(checkpoint, names.layer(self.shard.name))


class DummySource(LayerSource):
    """Makes random weights in the checkpoint's formats, for an engine's dummy load format."""

    def __init__(self, shard: LayerShard, experts: CheckpointExperts) -> None:
        super().__init__(shard, experts.read(experts.needed), list(experts.dialects.values()))
        self._experts = experts

    def finish(self, deliver: Deliver) -> None:
        deliver(Delivery(self._experts.made_up()))


class GgufSource(LayerSource):
    """Reads the experts from a GGUF file, and discards those of the engine's checkpoint."""

    is_checkpoint = False

    def __init__(self, shard: LayerShard, file: GgufFile, pairing: Pairing | None) -> None:
        self._experts = GgufExperts(shard, file)
        super().__init__(shard, self._experts.definition)
        self._parts = list(file.parts)
        self._pairing = pairing

    def check(self, router: Router) -> None:
        if self.shard.is_dummy:
            return
        if self._pairing:
            self._pairing.check(self._experts.layer, router.weight, self.shard.quantization)
        self._experts.take_over_scale(router.scale)

    def finish(self, deliver: Deliver) -> None:
        deliver(Delivery(self._experts.definition))

    def files(self) -> list[Path]:
        return self._parts


class StoreSource(LayerSource):
    """Stands for a layer that the store has already. It delivers nothing, and discards what the engine reads."""

    def __init__(self, original: LayerSource) -> None:
        super().__init__(original.shard, original.preview, original.dialects)
        self.is_checkpoint = original.is_checkpoint
        self._original = original

    def check(self, router: Router) -> None:
        self._original.check(router)

    def finish(self, deliver: Deliver) -> None:
        pass


class Sources:
    """Chooses the source of each layer, and holds what the sources share."""

    def __init__(self, gguf_name: str | None, location: Location | None) -> None:
        gguf = open_file(gguf_name) if gguf_name else None
        self.gguf_parts = gguf.parts if gguf else ()
        self._gguf_name = gguf_name
        self._gguf = gguf
        self._draft_reads_gguf = False
        self._pairing = Pairing(gguf, location) if gguf else None
        self._location = location
        self._spare: Spare = {}

    def take_whole_file(self, config: Mapping[str, Any]) -> DenseWeights:
        """Return the GGUF file's dense weights. No weight then comes from the original, so the two are not compared."""
        assert self._gguf
        self._pairing = None
        return DenseWeights(self._gguf, config)

    def take_draft(self, config: Mapping[str, Any]) -> Iterator[Named] | None:
        """Return the dense weights of the GGUF file's MTP layers, or None if the original's must be read instead."""
        assert self._gguf_name
        self._gguf = self._gguf or open_file(self._gguf_name)  # which was released once the model had loaded
        weights = self.take_whole_file(config)
        reason = weights.why_no_draft()
        if reason:
            log.info("the draft's weights come from the original model, since the GGUF file %s", reason)
            return None
        self._draft_reads_gguf = True
        return weights.of_the_draft()

    def reads_gguf(self, shard: LayerShard) -> bool:
        return self._gguf is not None and (self._draft_reads_gguf or not shard.is_draft)

    def of(self, shard: LayerShard) -> LayerSource:
        if self._gguf and self.reads_gguf(shard):
            return GgufSource(shard, self._gguf, self._pairing)
        experts = CheckpointExperts(shard)
        experts.check()
        if shard.is_dummy:
            return DummySource(shard, experts)
        return CheckpointSource(shard, experts, self._location, self._spare)

    def make_room(self, cores: Cores, packed_bytes: int, source_bytes: int = 0) -> None:
        """Drop the weights' files from the page cache, if a NUMA node has no room for its slices of that many bytes.

        The `source_bytes` that are read meanwhile may be cached on any node.
        """
        shares = {node: count / len(cores.cores) for node, count in cores.by_node.items() if node is not None}
        needed = {node: int(share * packed_bytes) + source_bytes for node, share in shares.items()}
        if packed_bytes and page_cache.crowds_a_node(needed):
            checkpoint = weight_files.find(self._location.folders() if self._location else [])
            page_cache.evict([*checkpoint.paths.values(), *self.gguf_parts])

    def release(self) -> None:
        """Unmap the GGUF file, and free the buffers of the last layer."""
        self._gguf = None
        self._pairing = None
        self._spare.clear()
