"""A shard is one rank's part of an engine's MoE layer, in terms that belong to no engine."""

from collections.abc import Mapping
from dataclasses import dataclass

from moe_plugin.checkpoint import names
from moe_plugin.checkpoint.rules.quantization import Quantization, UnsupportedError
from moe_plugin.core.activation import ACTIVATIONS, Activation
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.core.weight import Weight


@dataclass(frozen=True)
class LayerShard:
    """The sizes, experts and settings that one rank has of an MoE layer."""

    name: str  # of the module, such as model.layers.3.mlp.experts
    width: int
    intermediate: int  # this rank's share
    expert_ids: tuple[int, ...]  # the model's id of each expert on this rank
    total_experts: int
    activation: Activation
    quantization: Quantization
    has_bias: bool = False
    top_k: int = 1
    hashed_layers: int = 0  # how many of the model's first layers route a token by its id
    interleaved: bool = False  # gate and up rows alternate
    weight_on_input: bool = False
    tp_rank: int = 0
    tp_size: int = 1
    model_layers: int | None = None  # how many the model has, dense ones included
    is_draft: bool = False  # of a model for speculative decoding
    is_dummy: bool = False  # no checkpoint will be read

    @property
    def gated(self) -> bool:
        return ACTIVATIONS[self.activation.name].gated

    @property
    def layer_number(self) -> int | None:
        """The first number in the module's name. Engines' models call their lists of layers by many names."""
        return names.split_at_layer(self.name, lists=None)[0]

    @property
    def is_routed_by_hash(self) -> bool:
        return self.layer_number is not None and self.layer_number < self.hashed_layers

    @property
    def projections(self) -> tuple[str, ...]:
        return ("gate", "up", "down") if self.gated else ("up", "down")

    @property
    def expands_experts(self) -> bool:
        """Whether its experts are stored in several known dialects, and so are served in 16 bits."""
        try:
            return self.quantization.expands_experts(self.name, self.total_experts, self.projections)
        except UnsupportedError:
            return False

    def shape(self, projection: str) -> tuple[int, int]:
        """Return the rows and columns that this rank has of a projection."""
        return (self.width, self.intermediate) if projection == "down" else (self.intermediate, self.width)

    def whole_shape(self, projection: str) -> tuple[int, int]:
        """Return a projection's rows and columns before tensor parallelism divides it."""
        whole = self.intermediate * self.tp_size
        return (self.width, whole) if projection == "down" else (whole, self.width)

    def define(self, weights: Mapping[str, Weight]) -> LayerDefinition:
        """Return the layer that has these weights, which go by projection."""
        return LayerDefinition(
            weights.get("gate"), weights["up"], weights["down"], self.activation, self.weight_on_input
        )
