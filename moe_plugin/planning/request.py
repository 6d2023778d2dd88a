"""What a plan is asked for."""

import functools
from dataclasses import dataclass, field
from pathlib import Path

from moe_plugin.core.quantizing import TARGETS
from moe_plugin.engines.base import Engine
from moe_plugin.engines.parsers import Parsers
from moe_plugin.model.architecture import ExpertShape
from moe_plugin.model.model import Model
from moe_plugin.model.sizes import ExpertBytes, WeightSizes
from moe_plugin.util.rounding import ceil_div

PACKED_DENSE = tuple(TARGETS)  # from the largest on, as --moe-dense takes them


@dataclass(frozen=True)
class Store:
    """The folder that `--store` names, as a plan sees it."""

    folder: Path
    room: int  # what is free on its drive, and what it already has of this model
    names_ram: bool = False  # the command must give --moe-ram, since the user gave --ram
    is_in_ram: bool = False  # as on a tmpfs
    ram_in_use: int = 0  # on a tmpfs, the RAM that this model's files already take; zero if the user gave --ram


@dataclass(frozen=True)
class Request:
    """A model, an engine, a machine's memory, and the options that the user has chosen."""

    model: Model
    engine: Engine
    ram: int
    gpus: tuple[int, ...]  # the VRAM of each, in the order of the stages and then the ranks; none for the CPU alone
    context: int
    ranks: int = 1  # of tensor parallelism
    quantize: str | None = None
    dense: str | None = None  # what 16-bit dense weights become while loading: the engine's fp8, or the plugin's int6
    kv_cache: str | None = None  # its type, if that is not the model's
    store: Store | None = None
    drafts: bool = False  # for speculative decoding, with the model's own MTP layers
    chunk: int | None = None  # by default, the plan chooses this and the next two
    requests: int | None = None
    draft_tokens: int | None = None
    stages: int = 1  # of pipeline parallelism
    recodes: bool = False
    takes_images: bool = True  # if the model has a vision encoder
    parsers: Parsers = field(default_factory=Parsers)
    shared_memory: int | None = None  # what /dev/shm has free, if the plan is for this machine

    @property
    def workers(self) -> int:
        return self.ranks * self.stages

    @property
    def has_unequal_gpus(self) -> bool:
        return len(set(self.gpus)) > 1

    def gpus_of(self, stage: int) -> tuple[int, ...]:
        return self.gpus[stage * self.ranks : (stage + 1) * self.ranks]

    @functools.cached_property
    def weights(self) -> WeightSizes:
        """The sizes of the weights as the engine's device will hold them."""
        return self._quantized_weights.without_embedding() if self.embedding_in_ram else self._quantized_weights

    @functools.cached_property
    def _quantized_weights(self) -> WeightSizes:
        weights = self.model.weights
        if self.has_fp8_dense:
            return weights.with_dense_in_fp8()
        return weights.with_dense_packed(self.dense) if self.dense else weights

    @property
    def embedding_in_ram(self) -> int:
        """The bytes of an embedding that stays in pinned RAM, as it does beside a GPU with packed dense layers."""
        weights = self._quantized_weights
        is_in_ram = self.gpus and weights.has_packed_dense and weights.head_bytes
        return weights.embedding_bytes if is_in_ram else 0

    @property
    def has_fp8_dense(self) -> bool:
        return self.dense == "fp8"

    @property
    def routed(self) -> list[ExpertBytes]:
        """The sizes of the experts of each MoE layer, followed by a draft's if it is loaded."""
        weights = self.model.weights
        return [*weights.routed, *weights.draft] if self.drafts else list(weights.routed)

    @functools.cached_property
    def shapes(self) -> list[ExpertShape]:
        """The shape of each of `routed`."""
        model = self.model.architecture
        drafts = [len(model.layers)] * (len(self.routed) - len(self.model.weights.routed))
        return list(map(model.experts_of, [*self.model.weights.moe_layers, *drafts]))

    def expert_bytes_on_a_rank(self, layer: ExpertBytes, shape: ExpertShape) -> int:
        return ceil_div(layer.packed_bytes, shape.count * self.ranks)

    @property
    def tables_in_ram(self) -> int:
        """The bytes of n-gram tables that the engine keeps in RAM when it runs on a GPU."""
        return self.weights.tables if self.engine.keeps_tables_in_ram(self.model.architecture.config) else 0

    @property
    def encoder_bytes(self) -> int:
        """The bytes of vision and audio encoders on each rank. They count whole, since some are not divided."""
        return self.weights.encoders if self.engine.loads_encoders(self.model.architecture, self.takes_images) else 0
