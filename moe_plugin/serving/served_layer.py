"""What is known of one layer of a served model, from its declaration until its experts are built."""

from dataclasses import dataclass, field

import torch

from moe_plugin.backends.base import Backend, Layer, LayerBuilder, LayerConfig, Split
from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.storage.store.layer_file import LayerFile

_ROUTERS = ("gate.weight", "gate.wg.weight", "router.weight", "router.proj.weight")


@dataclass(eq=False)
class ServedLayer:
    shard: LayerShard
    config: LayerConfig
    source_bytes: int
    is_quantizable: bool
    parameters: dict[str, torch.Tensor] = field(default_factory=dict)  # for the engine's loader to write to
    router: torch.Tensor | None = None
    routers_scale: torch.Tensor | None = None  # a factor for each expert, which Gemma has
    is_stored: bool = False  # its experts go through the store
    file: LayerFile | None = None  # once they are there
    ram_share: float = 1  # of its experts, for which the store's budget has room
    builder: LayerBuilder | None = None  # once it is placed
    gpu_experts: int = 0  # the GPU starts with the first of this rank's
    experts: Layer = field(init=False, repr=False)  # once it is built

    @property
    def packed_bytes(self) -> int:
        return self.config.experts * self.config.expert_bytes

    @property
    def bytes_in_store(self) -> int:
        return self.config.experts * self.config.layout.record_bytes

    @property
    def host_bytes(self) -> int:
        adapts = self.builder and self.builder.split is Split.ADAPTING
        on_gpu_alone = 0 if adapts else self.gpu_experts * self.config.expert_bytes
        return min(self.packed_bytes - on_gpu_alone, int(self.ram_share * self.packed_bytes))

    def place(self, backend: Backend, gpu_experts: int, adapts: bool) -> None:
        split = Split.NONE if gpu_experts == self.config.experts else Split.ADAPTING if adapts else Split.FIXED
        self.builder, self.gpu_experts = backend.prepare(self.config, split), gpu_experts

    def find_router(self, block: torch.nn.Module) -> None:
        """Remembers the router of the engine's MoE block, to compare with a GGUF file's once it is loaded."""
        shape = (self.shard.total_experts, self.shard.width)
        for name, parameter in block.named_parameters():
            if name.endswith(_ROUTERS) and parameter.shape == shape:
                self.router = parameter.detach()
            elif name.endswith("per_expert_scale") and parameter.shape == shape[:1]:
                self.routers_scale = parameter
