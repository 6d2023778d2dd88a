"""What is known of a layer before its weights are read: once it is declared, and once it is placed."""

from dataclasses import dataclass
from typing import Self

from moe_plugin.backends.base import Backend, LayerBuilder, LayerConfig, Split
from moe_plugin.checkpoint.layer_shard import LayerShard


@dataclass(frozen=True)
class DeclaredLayer:
    """A layer whose formats and sizes are known, and whose CPU kernels have been checked."""

    number: int  # of the worker's layers that were declared before it
    shard: LayerShard
    config: LayerConfig
    source_bytes: int
    is_quantizable: bool
    is_in_store: bool = False  # it was found there, so its experts are not read or packed
    ram_share: float = 1  # of its experts, for which the store's budget has room

    @property
    def packed_bytes(self) -> int:
        return self.config.experts * self.config.expert_bytes

    @property
    def bytes_in_store(self) -> int:
        return self.config.experts * self.config.layout.record_bytes

    @property
    def most_host_bytes(self) -> int:
        """The RAM that its experts take if no GPU has any."""
        return min(self.packed_bytes, int(self.ram_share * self.packed_bytes))


@dataclass(frozen=True)
class PlacedLayer:
    """A declared layer, with a device that is ready for it."""

    declared: DeclaredLayer
    builder: LayerBuilder
    gpu_experts: int = 0  # the GPU starts with the first of this rank's

    @classmethod
    def on(cls, backend: Backend, layer: DeclaredLayer, gpu_experts: int, adapts: bool) -> Self:
        """Prepare a back end to hold that many of a layer's experts."""
        split = Split.ADAPTING if adapts else Split.FIXED
        if gpu_experts == layer.config.experts:
            split = Split.NONE
        return cls(layer, backend.prepare(layer.config, split), gpu_experts)

    @property
    def config(self) -> LayerConfig:
        return self.builder.config

    @property
    def adapts(self) -> bool:
        return self.builder.split is Split.ADAPTING

    @property
    def device_bytes(self) -> int:
        return self.gpu_experts * self.config.expert_bytes

    @property
    def host_bytes(self) -> int:
        only_on_gpu = 0 if self.adapts else self.device_bytes
        return min(self.declared.packed_bytes - only_on_gpu, self.declared.most_host_bytes)
