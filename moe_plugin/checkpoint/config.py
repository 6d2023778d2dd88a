"""The keys of a config.json that decide on memory, under whichever name a family gives them."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import torch
from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from moe_plugin.checkpoint.quantization import Quantization

_LANGUAGE_MODEL = ("text_config", "llm_config", "language_config")
_QUANTIZATION = ("quantization_config", "compression_config")
_Count = Annotated[int, Field(ge=0, le=10_000)]  # of things that are listed one by one


def _named(*names: str) -> Any:
    return Field(validation_alias=AliasChoices(*names))


class KimiDeltaAttention(BaseModel):
    full_attn_layers: list[int]  # counted from 1
    num_heads: PositiveInt
    head_dim: PositiveInt
    use_full_rank_gate: bool = False


class Vision(BaseModel):
    """A vision tower, taken for a plain transformer whose output is merged four patches at a time."""

    layers: Annotated[NonNegativeInt, _named("depth", "vt_num_hidden_layers", "num_hidden_layers")] = 0
    width: Annotated[NonNegativeInt, _named("vt_hidden_size", "hidden_size")] = 0
    intermediate: Annotated[NonNegativeInt, _named("vt_intermediate_size", "intermediate_size")] = 0

    def weights(self, hidden_size: int) -> int:
        layer, merged = self.width * (4 * self.width + 2 * self.intermediate), 4 * self.width
        return self.layers * layer + merged * (merged + hidden_size)


class Config(BaseModel):
    """A size of zero means that the model has no such part."""

    model_type: str = ""
    dtype: Annotated[str, _named("dtype", "torch_dtype")] = "bfloat16"
    hidden_size: PositiveInt
    vocab_size: PositiveInt
    num_hidden_layers: _Count = 0
    tie_word_embeddings: bool = False
    max_position_embeddings: NonNegativeInt = 0
    rope: Annotated[dict[str, Any], _named("rope_scaling", "rope_parameters")] = {}
    auto_map: dict[str, Any] = {}
    quantization_config: Annotated[dict[str, Any], _named(*_QUANTIZATION)] = {}
    expert_dtype: str = ""
    predicting_layers: Annotated[NonNegativeInt, _named("num_nextn_predict_layers", "mtp_num_hidden_layers")] = 0
    hc_mult: PositiveInt = 1  # residual streams
    vision: Annotated[Vision | None, _named("vision_config")] = None

    # Which layer is what.
    layer_types: Annotated[list[str], _named("layer_types", "layers_block_type")] = []
    hybrid_override_pattern: str = ""
    full_attention_interval: Annotated[PositiveInt, _named("full_attention_interval", "attn_layer_period")] = 1
    mlp_layer_types: list[str] = []
    first_dense_layers: Annotated[
        NonNegativeInt, _named("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    ] = 0
    moe_layer_freq: PositiveInt | list[int] = 1
    moe_step: Annotated[
        NonNegativeInt, _named("decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period")
    ] = 1
    mlp_only_layers: list[int] = []

    # Experts, and the other MLPs.
    experts: Annotated[_Count, _named("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")] = 0
    top_k: Annotated[
        NonNegativeInt, _named("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k")
    ] = 0
    expert_intermediate: Annotated[NonNegativeInt, _named("moe_intermediate_size", "intermediate_size")] = 0
    dense_intermediate: Annotated[NonNegativeInt, _named("intermediate_size_mlp", "intermediate_size")] = 0
    latent_width: Annotated[NonNegativeInt, _named("routed_expert_hidden_size", "moe_latent_size")] = 0
    shared_experts: Annotated[
        NonNegativeInt, _named("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
    ] = 0
    shared_intermediate: Annotated[
        NonNegativeInt,
        _named("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"),
    ] = 0
    activation: Annotated[str, _named("mlp_hidden_act", "hidden_act")] = ""

    # Attention.
    num_attention_heads: PositiveInt
    num_key_value_heads: NonNegativeInt = 0
    head_dim: NonNegativeInt = 0
    window: Annotated[int, _named("sliding_window", "attention_chunk_size", "window_size")] = 0
    q_lora_rank: NonNegativeInt = 0
    kv_lora_rank: NonNegativeInt = 0
    qk_nope_head_dim: NonNegativeInt = 0
    qk_rope_head_dim: NonNegativeInt = 0
    v_head_dim: NonNegativeInt = 0
    has_output_gate: Annotated[bool, _named("mla_use_output_gate", "attn_output_gate")] = False
    index_n_heads: NonNegativeInt = 0
    index_head_dim: NonNegativeInt = 0
    compress_ratios: list[NonNegativeInt] = []
    o_groups: PositiveInt = 1
    o_lora_rank: NonNegativeInt = 0

    # Mamba and linear attention.
    linear_attn_config: KimiDeltaAttention | None = None
    state_heads: Annotated[NonNegativeInt, _named("mamba_num_heads", "mamba_n_heads", "linear_num_value_heads")] = 0
    state_head_dim: Annotated[NonNegativeInt, _named("mamba_head_dim", "mamba_d_head", "linear_value_head_dim")] = 0
    state_size: Annotated[NonNegativeInt, _named("ssm_state_size", "mamba_d_state", "linear_key_head_dim")] = 0
    state_groups: Annotated[NonNegativeInt, _named("mamba_n_groups", "n_groups", "linear_num_key_heads")] = 1

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """The keys of a nested language model win over its wrapper's."""
        levels = [values, *(values[key] for key in _LANGUAGE_MODEL if isinstance(values.get(key), Mapping))]
        try:
            return cls.model_validate({k: v for level in levels for k, v in level.items() if v not in (None, {})})
        except ValidationError as error:
            problems = {
                problem["loc"][0]: "is missing"
                if problem["type"] == "missing" and len(problem["loc"]) == 1
                else f"is unusable ({problem['msg'].lower()})"
                for problem in error.errors()
            }
            raise ValueError(", ".join(f"{key} {problem}" for key, problem in problems.items())) from None

    @property
    def quantization(self) -> Quantization:
        dtype = torch.float16 if self.dtype == "float16" else torch.bfloat16
        return Quantization(self.quantization_config, dtype, self.model_type, self.expert_dtype)

    @property
    def longest_context(self) -> int:
        """It is zero if the config does not say."""
        original, factor = self.rope.get("original_max_position_embeddings"), self.rope.get("factor")
        stretched = int(original * factor) if isinstance(original, int) and isinstance(factor, int | float) else 0
        return max(self.max_position_embeddings, stretched)


def quantization_config_of(config: Any) -> dict[str, Any]:
    """Takes it from a transformers config, or from that of its language model."""
    holders = (getattr(each, key, None) for each in (config, config.get_text_config()) for key in _QUANTIZATION)
    values: Any = next(filter(None, holders), {})
    return dict(values) if isinstance(values, Mapping) else values.to_dict()
