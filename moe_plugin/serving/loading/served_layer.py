"""The handle through which an engine's adapter reaches one of its layers."""

from dataclasses import dataclass
from typing import Self

import torch

from moe_plugin.backends.base import Layer
from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.serving.layer_stages import DeclaredLayer

_ROUTERS = ("gate.weight", "gate.wg.weight", "router.weight", "router.proj.weight")


@dataclass(frozen=True)
class Router:
    """The parameters of the engine's router for a layer, as far as they were found."""

    weight: torch.Tensor | None = None
    scale: torch.Tensor | None = None  # a factor for each expert, which Gemma has

    @classmethod
    def of(cls, block: torch.nn.Module, shard: LayerShard) -> Self:
        weight = None
        scale = None
        for name, parameter in block.named_parameters():
            if name.endswith(_ROUTERS) and parameter.shape == (shard.total_experts, shard.width):
                weight = parameter.detach()
            elif name.endswith("per_expert_scale") and parameter.shape == (shard.total_experts,):
                scale = parameter
        return cls(weight, scale)


class ServedLayer:
    """A layer that the loader has taken over. The engine writes to its `parameters`, and later calls its `experts`."""

    def __init__(
        self,
        declared: DeclaredLayer,
        parameters: dict[str, torch.Tensor],
        is_from_checkpoint: bool,
        built: dict[int, Layer],
    ) -> None:
        self.shard = declared.shard
        self.is_in_store = declared.is_in_store
        self.is_from_checkpoint = is_from_checkpoint  # now, or when it was stored
        self.parameters = parameters
        self.router = Router()
        self._number = declared.number
        self._built = built  # the loader's layers that are ready to run, by number

    @property
    def experts(self) -> Layer:
        """The layer that runs, which exists once the loader is complete."""
        return self._built[self._number]

    def find_router(self, block: torch.nn.Module) -> None:
        """Remember the router of the engine's MoE block, to compare with a GGUF file's once it is loaded."""
        self.router = Router.of(block, self.shard)
