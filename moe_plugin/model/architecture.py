"""Which of a model's layers have experts, and what each keeps of a request, as its config says."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from moe_plugin.model import mixers
from moe_plugin.model.config import MOST_LAYERS, Config
from moe_plugin.model.mixers import Mixer

_NEMOTRON_LETTERS = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}
_COMPRESSION = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
_LLAMA4_FULL_ATTENTION_INTERVAL = 4
_DRAFTS_WITHOUT_EXPERTS = ("step3p", "longcat")


@dataclass(frozen=True)
class ExpertShape:
    """The routed experts of one layer."""

    count: int
    top_k: int
    intermediate: int
    width: int
    inputs: tuple[str, ...]  # the projections before the activation

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The rows and columns of each projection."""
        return {**dict.fromkeys(self.inputs, (self.intermediate, self.width)), "down": (self.width, self.intermediate)}

    @property
    def weights(self) -> int:
        """The number of weights in one expert."""
        return (len(self.inputs) + 1) * self.intermediate * self.width

    @property
    def share_of_a_token(self) -> float:
        """The fraction of the experts that one token uses."""
        return self.top_k / self.count


@dataclass(frozen=True)
class DecoderLayer:
    """One layer: its attention or what stands in for it, and its MLPs."""

    mixer: Mixer
    intermediate: int  # of the MLPs that every token goes through
    is_moe: bool


@dataclass(frozen=True)
class Architecture:
    """A model's config and decoder layers. Its MTP layers are not among them."""

    config: Config
    layers: list[DecoderLayer]
    values: Mapping[str, Any] = field(default_factory=dict, repr=False)  # config.json; empty in `mtp_model`

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        config = Config.parse(values)
        pattern = config.hybrid_override_pattern
        kinds = config.layer_types or [_NEMOTRON_LETTERS.get(letter, letter) for letter in pattern]
        count = config.num_hidden_layers or len(kinds)
        if not count:
            raise ValueError("num_hidden_layers is missing")
        if count > MOST_LAYERS:
            raise ValueError(f"it lists {count} layers, and the most that can be planned is {MOST_LAYERS}")
        if 0 < len(kinds) < count:
            raise ValueError(f"num_hidden_layers is {count}, but the types of only {len(kinds)} are given")
        # In Nemotron-H, a layer is either a mixer or an MLP.
        alternates = bool(pattern or {"moe", "mlp"} & set(kinds))
        layers = []
        for index, kind in enumerate(kinds[:count] or [""] * count):
            is_mlp = kind in ("moe", "mlp")
            has_experts = config.experts > 0 and _of_layer(config.experts_by_layer, index, count, config.experts) > 0
            is_moe = has_experts and (kind == "moe" if alternates else _is_moe(config, index))
            shared = _of_layer(config.shared_intermediate_by_layer, index, count, config.shared_intermediate)
            intermediate = _intermediate(config, is_moe, shared) if is_mlp or not alternates else 0
            mixer = Mixer() if is_mlp else _mixer(config, index, kind)
            layers.append(DecoderLayer(mixer, intermediate, is_moe))
        return cls(config, layers, values)

    @property
    def class_name(self) -> str:
        """The name by which an engine finds its code for the model. It is empty if the config has none."""
        names = self.values.get("architectures")
        return str(names[0]) if names and isinstance(names, list) else ""

    @property
    def moe_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if layer.is_moe]

    def with_moe_layers(self, indices: Collection[int]) -> Self:
        """Return a copy in which just these layers have routed experts."""
        layers = [dataclasses.replace(layer, is_moe=index in indices) for index, layer in enumerate(self.layers)]
        return dataclasses.replace(self, layers=layers)

    @property
    def expert_width(self) -> int:
        """The size of an expert's input, which is less than the hidden size for latent experts."""
        return self.config.latent_width or self.config.hidden_size

    @property
    def mlp_inputs(self) -> tuple[str, ...]:
        """The projections that come before an MLP's activation."""
        return ("up",) if self.config.activation == "relu2" else ("gate", "up")

    def experts_of(self, index: int) -> ExpertShape:
        """Return the shape of a layer's experts. One that follows the model's layers is taken to have the largest."""
        config = self.config

        def size(by_layer: list[int], largest: int) -> int:
            if index >= len(self.layers):
                return largest
            return _of_layer(by_layer, index, len(self.layers), largest) or largest

        return ExpertShape(
            size(config.experts_by_layer, config.experts),
            size(config.top_k_by_layer, config.top_k),
            size(config.expert_intermediate_by_layer, config.expert_intermediate),
            self.expert_width,
            self.mlp_inputs,
        )

    @property
    def experts_have_biases(self) -> bool:
        return self.config.model_type == "gpt_oss"

    @property
    def rotary_elements(self) -> int:
        """The size of the rotary tables. Engines make one for each size of head, with every position of the model."""
        return self.config.longest_context * sum({layer.mixer.rotated for layer in self.layers})

    def mtp_model(self) -> "Architecture":
        """Return the MTP layers as a model of their own. Each has attention and the last layer's MLP."""
        config = self.config
        last = self.layers[-1]
        attention = next((layer.mixer for layer in reversed(self.layers) if layer.mixer.kept), last.mixer)
        layer = dataclasses.replace(last, mixer=attention)
        if config.model_type.startswith(_DRAFTS_WITHOUT_EXPERTS):
            layer = DecoderLayer(attention, config.dense_intermediate, is_moe=False)
        return Architecture(config, [layer] * max(config.mtp_layers, 1))


def _of_layer(sizes: list[int], index: int, layers: int, otherwise: int) -> int:
    """Return a layer's entry of a list. A shorter list is of something else, such as text and images."""
    return sizes[index] if len(sizes) >= layers else otherwise


def _is_moe(config: Config, index: int) -> bool:
    if config.model_type.startswith("deepseek_v4"):  # SGLang's class for its config adds V3's dense layers, unused
        return True
    if index < len(config.mlp_layer_types):
        return config.mlp_layer_types[index] != "dense"
    if config.moe_layers:
        return index in config.moe_layers
    frequency = config.moe_layer_freq
    if isinstance(frequency, list):
        return any(frequency[index : index + 1])
    is_due = index % frequency == 0 and config.moe_step > 0 and (index + 1) % config.moe_step == 0
    return is_due and index >= config.first_dense_layers and index not in config.mlp_only_layers


def _mixer(config: Config, index: int, kind: str) -> Mixer:
    """Return a layer's attention, or what stands in for it. `kind` is empty if the config lists no types."""
    if kind == "conv":
        return mixers.convolution(config)
    if kind in ("mamba", "linear_attention") or not (kind or _attends(config, index)):
        return mixers.recurrence(config) if config.state_heads else mixers.delta_attention(config)
    if config.o_lora_rank:
        ratios = config.compress_ratios
        ratio = ratios[index] if index < len(ratios) else _COMPRESSION.get(kind, 0)
        return mixers.compressed_attention(config, index, ratio)
    if config.kv_lora_rank:
        mixer = mixers.latent_attention(config, index)
        return mixer.twice() if config.model_type.startswith("longcat") else mixer
    if not kind and config.model_type.startswith("llama4") and (index + 1) % _LLAMA4_FULL_ATTENTION_INTERVAL:
        kind = "chunked_attention"
    return mixers.attention(config, index, is_windowed=kind in ("sliding_attention", "chunked_attention"))


def _attends(config: Config, index: int) -> bool:
    """Return whether a layer has full attention, in a model whose config lists no types."""
    numbers = config.full_attention_numbers
    return index + 1 in numbers if numbers else (index + 1) % config.full_attention_interval == 0


def _intermediate(config: Config, is_moe: bool, shared_intermediate: int) -> int:
    """Return the summed intermediate sizes of a layer's MLPs that every token goes through."""
    if config.model_type.startswith("longcat"):  # it has two dense MLPs beside the experts
        return 2 * config.dense_intermediate
    if config.model_type.startswith("gemma4") or not is_moe:  # Gemma has one beside them
        return config.dense_intermediate
    shared_experts = config.shared_experts or (1 if config.model_type.startswith("llama4") else 0)
    return shared_intermediate or shared_experts * config.expert_intermediate
