"""An engine's MoE layer, described in terms that belong to no engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from moe_plugin.activation import ACTIVATIONS, Activation


@dataclass(frozen=True)
class LayerSpec:
    name: str
    width: int
    intermediate: int  # this rank's share
    expert_ids: tuple[int, ...]  # the model's id of each expert on this rank
    total_experts: int
    activation: Activation
    has_bias: bool = False
    interleaved: bool = False  # gate and up rows alternate
    weight_on_input: bool = False
    tp_rank: int = 0
    tp_size: int = 1
    model_layers: int | None = None  # dense ones included
    is_draft: bool = False  # of a model for speculative decoding
    is_dummy: bool = False  # no checkpoint will be read
    fp8_block: tuple[int, int] | None = None  # the shapes cannot tell it when the last block is ragged
    quantization: Mapping[str, Any] = field(default_factory=dict)  # the checkpoint's quantization_config

    @property
    def gated(self) -> bool:
        return ACTIVATIONS[self.activation.name].gated

    @property
    def projections(self) -> tuple[str, ...]:
        return ("gate", "up", "down") if self.gated else ("up", "down")

    def shape(self, projection: str) -> tuple[int, int]:
        return (self.width, self.intermediate) if projection == "down" else (self.intermediate, self.width)

    def whole_shape(self, projection: str) -> tuple[int, int]:
        """Before tensor parallelism divides it."""
        whole = self.intermediate * self.tp_size
        return (self.width, whole) if projection == "down" else (whole, self.width)


def describe_model(config: Any, text_config: Any) -> dict[str, Any]:
    """The fields of a LayerSpec that come from a transformers config, and from that of its language model."""
    quantization = getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None)
    if quantization and not isinstance(quantization, Mapping):
        quantization = quantization.to_dict()
    return {"model_layers": getattr(text_config, "num_hidden_layers", None), "quantization": quantization or {}}
