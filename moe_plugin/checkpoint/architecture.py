"""A model's layers, as its config describes them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from moe_plugin.checkpoint import mixers
from moe_plugin.checkpoint.config import Config
from moe_plugin.checkpoint.mixers import Matrices, Mixer

_NEMOTRON_LETTERS = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}
_COMPRESSION = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


@dataclass(frozen=True)
class DecoderLayer:
    mixer: Mixer
    mlp: Matrices  # all but the routed experts
    is_moe: bool


@dataclass(frozen=True)
class Architecture:
    """Layers that predict further tokens are no part of it."""

    config: Config
    layers: list[DecoderLayer]

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        config = Config.parse(values)
        kinds = config.layer_types or [_NEMOTRON_LETTERS.get(each, each) for each in config.hybrid_override_pattern]
        if not (count := config.num_hidden_layers or len(kinds)):
            raise ValueError("num_hidden_layers is missing")
        if 0 < len(kinds) < count:
            raise ValueError(f"num_hidden_layers is {count}, but the types of only {len(kinds)} are given")
        # In Nemotron-H, a layer is either a mixer or an MLP.
        alternates = bool(config.hybrid_override_pattern or {"moe", "mlp"} & set(kinds))
        layers = []
        for index, kind in enumerate(kinds[:count] or [""] * count):
            is_mlp = kind in ("moe", "mlp")
            is_moe = config.experts > 0 and (kind == "moe" if alternates else _is_moe(config, index))
            mlp = _mlp(config, is_moe) if is_mlp or not alternates else {}
            layers.append(DecoderLayer(Mixer({}) if is_mlp else _mixer(config, index, kind), mlp, is_moe))
        return cls(config, layers)

    @property
    def moe_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if layer.is_moe]

    @property
    def expert_width(self) -> int:
        return self.config.latent_width or self.config.hidden_size

    @property
    def expert_matrices(self) -> Matrices:
        return _projections(self.config, "", self.expert_width, self.config.expert_intermediate)

    @property
    def experts_have_biases(self) -> bool:
        return self.config.model_type == "gpt_oss"

    def predicting_layers(self) -> "Architecture":
        """Returns the layers that predict further tokens as a model. Each has attention and the last layer's MLP."""
        attention = next((each.mixer for each in reversed(self.layers) if each.mixer.kept), self.layers[-1].mixer)
        layer = dataclasses.replace(self.layers[-1], mixer=attention)
        return Architecture(self.config, [layer] * max(self.config.predicting_layers, 1))

    def module(self, index: int, part: str) -> str:
        """The checkpoint's name for a layer's `self_attn` or `mlp`."""
        return f"layers.{index}.{'mixer' if self.config.model_type.startswith('nemotron_h') else part}"

    def experts_module(self, index: int) -> str:
        is_beside_the_mlp = self.config.model_type.startswith("gemma4")
        return f"layers.{index}.experts" if is_beside_the_mlp else f"{self.module(index, 'mlp')}.experts"

    def dense_matrices(self, index: int) -> Matrices:
        parts = {"self_attn": self.layers[index].mixer.matrices, "mlp": self.layers[index].mlp}
        return {f"{self.module(index, part)}.{name}": shape for part in parts for name, shape in parts[part].items()}


def _is_moe(config: Config, index: int) -> bool:
    if index < len(config.mlp_layer_types):
        return config.mlp_layer_types[index] != "dense"
    if isinstance(frequency := config.moe_layer_freq, list):
        return any(frequency[index : index + 1])
    is_due = index % frequency == 0 and config.moe_step > 0 and (index + 1) % config.moe_step == 0
    return is_due and index >= config.first_dense_layers and index not in config.mlp_only_layers


def _mixer(config: Config, index: int, kind: str) -> Mixer:
    if config.linear_attn_config and index + 1 not in config.linear_attn_config.full_attn_layers:
        return mixers.kimi_delta_attention(config.linear_attn_config, config.hidden_size)
    if kind in ("mamba", "linear_attention", "conv") or (not kind and (index + 1) % config.full_attention_interval):
        return mixers.recurrence(config)
    if config.o_lora_rank:
        ratios = config.compress_ratios
        return mixers.compressed_attention(config, ratios[index] if index < len(ratios) else _COMPRESSION.get(kind, 0))
    if config.kv_lora_rank:
        return mixers.latent_attention(config)
    return mixers.attention(config, is_windowed=kind in ("sliding_attention", "chunked_attention"))


def _mlp(config: Config, is_moe: bool) -> Matrices:
    hidden = config.hidden_size
    if not is_moe:
        return _projections(config, "", hidden, config.dense_intermediate)
    shared = config.shared_experts or config.model_type.startswith("llama4")
    return {
        "gate": (config.experts, hidden),
        "latent_down": (config.latent_width, hidden),
        "latent_up": (hidden, config.latent_width),
        **_projections(
            config, "shared_experts.", hidden, config.shared_intermediate or shared * config.expert_intermediate
        ),
    }


def _projections(config: Config, prefix: str, width: int, intermediate: int) -> Matrices:
    inputs = ("up",) if config.activation == "relu2" else ("gate", "up")
    matrices = {f"{prefix}{name}_proj": (intermediate, width) for name in inputs}
    return matrices | {f"{prefix}down_proj": (width, intermediate)}
