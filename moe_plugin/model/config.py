"""The keys of a config.json that decide on memory, under whichever name a family gives them."""

import functools
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

import torch
from pydantic import AliasChoices, AliasPath, BaseModel, BeforeValidator, Field, ValidationError

from moe_plugin.checkpoint.rules.quantization import Quantization

MOST_LAYERS = 1000
HIDDEN_QUANTIZATION = "moe_plugin_quantization_config"  # where it is kept when an engine is not to see it
_LANGUAGE_MODEL = ("thinker_config", "text_config", "llm_config", "language_config")
_QUANTIZATION = (HIDDEN_QUANTIZATION, "quantization_config", "compression_config")
_EXPERTS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts", "ffn_config.moe_num_experts")
_TOP_K = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "top_k_experts",
    "moe_k",
    "moe_topk",
    "moe_top_k",
    "ffn_config.moe_top_k",
)
_EXPERT_INTERMEDIATE = (
    "moe_intermediate_size",
    "expert_ffn_hidden_size",
    "expert_intermediate_size",
    "ffn_config.ffn_hidden_size",
    "intermediate_size",
)
_SHARED_INTERMEDIATE = (
    "moe_shared_expert_intermediate_size",
    "shared_expert_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
)

# Some families give a size for each layer. The largest then stands for all.
_Largest = BeforeValidator(lambda value: max(value) if _are_numbers(value) else value)
_Size = Annotated[int, Field(ge=0, lt=1 << 31), _Largest]
_Positive = Annotated[int, Field(gt=0, lt=1 << 31), _Largest]
_ByLayer = Annotated[list[_Size], BeforeValidator(lambda value: value if _are_numbers(value) else [])]
_Layers = Annotated[int, Field(ge=0, le=MOST_LAYERS)]
_Indices = Annotated[list[int], BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)]


def _are_numbers(value: object) -> bool:
    return isinstance(value, list) and {*map(type, value)} == {int}


def _named(*names: str) -> Any:
    """Return a field that is read from the first of these keys that a config has. A dot stands for nesting."""
    return Field(validation_alias=AliasChoices(*(AliasPath(*name.split(".")) for name in names)))


class Heads(BaseModel):
    """The heads of one layer whose attention differs from the others'."""

    num_key_value_heads: _Size = 0
    head_dim: _Size = 0


class Vision(BaseModel):
    """The sizes of a vision encoder."""

    layers: Annotated[_Size, _named("depth", "vt_num_hidden_layers", "num_hidden_layers", "layers")] = 0
    width: Annotated[_Size, _named("vt_hidden_size", "hidden_size", "width")] = 0
    intermediate: Annotated[_Size, _named("vt_intermediate_size", "intermediate_size")] = 0


class Rope(BaseModel):
    """How far the rotary embedding's scaling stretches the context."""

    original_max_position_embeddings: _Size = 0
    factor: Annotated[float, Field(ge=0, lt=1 << 31)] = 0


class Config(BaseModel):
    """A model's sizes, under one name each. A size of zero means that the model has no such part."""

    model_type: str = ""
    dtype: Annotated[str, _named("dtype", "torch_dtype")] = "bfloat16"
    hidden_size: Annotated[_Positive, _named("hidden_size", "d_model")]
    vocab_size: _Positive
    # LongCat's num_hidden_layers counts each layer's two attention blocks.
    num_hidden_layers: Annotated[_Layers, _named("num_layers", "num_hidden_layers", "n_layers")] = 0
    tie_word_embeddings: bool = False
    max_position_embeddings: Annotated[_Size, _named("max_position_embeddings", "model_max_length")] = 0
    rope: Annotated[Rope, _named("rope_scaling", "rope_parameters")] = Rope()
    auto_map: dict[str, Any] = {}
    quantization_config: Annotated[dict[str, Any], _named(*_QUANTIZATION)] = {}
    expert_dtype: str = ""
    mtp_layers: Annotated[_Layers, _named("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")] = 0
    hc_mult: Annotated[_Positive, _named("hc_mult", "hc_count")] = 1  # residual streams
    vision: Annotated[Vision | None, _named("vision_config")] = None

    # Which layer is what. Lists may go on to the MTP layers.
    layer_types: Annotated[list[str], _named("layer_types", "layers_block_type")] = []
    hybrid_override_pattern: str = ""
    full_attention_interval: Annotated[
        _Positive, _named("full_attention_interval", "attn_layer_period", "layer_group_size")
    ] = 1
    full_attention_numbers: Annotated[list[int], _named("linear_attn_config.full_attn_layers")] = []  # from 1
    mlp_layer_types: list[str] = []
    moe_layers: Annotated[_Indices, _named("moe_layers_enum", "moe_layers")] = []
    first_dense_layers: Annotated[
        _Size, _named("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    ] = 0
    moe_layer_freq: list[int] | _Positive = 1
    moe_step: Annotated[
        _Size, _named("decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period", "moe_layer_interval")
    ] = 1
    mlp_only_layers: list[int] = []

    # Experts, and the other MLPs.
    experts: Annotated[_Size, Field(le=10_000), _named(*_EXPERTS)] = 0
    top_k: Annotated[_Size, _named(*_TOP_K)] = 0
    expert_intermediate: Annotated[_Size, _named(*_EXPERT_INTERMEDIATE)] = 0
    dense_intermediate: Annotated[
        _Size, _named("intermediate_size_mlp", "dense_intermediate_size", "ffn_hidden_size", "intermediate_size")
    ] = 0
    latent_width: Annotated[_Size, _named("routed_expert_hidden_size", "moe_latent_size")] = 0
    shared_experts: Annotated[
        _Size, _named("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert")
    ] = 0
    shared_intermediate: Annotated[_Size, _named(*_SHARED_INTERMEDIATE)] = 0
    # The same four for each layer, where they differ. Those above are then the largest.
    experts_by_layer: Annotated[_ByLayer, _named(*_EXPERTS)] = []
    top_k_by_layer: Annotated[_ByLayer, _named(*_TOP_K)] = []
    expert_intermediate_by_layer: Annotated[_ByLayer, _named(*_EXPERT_INTERMEDIATE)] = []
    shared_intermediate_by_layer: Annotated[_ByLayer, _named(*_SHARED_INTERMEDIATE)] = []
    activation: Annotated[str, _named("mlp_hidden_act", "hidden_act", "hidden_activation")] = ""
    has_clamp: Annotated[bool, BeforeValidator(bool), _named("swiglu_limit", "swiglu_limits")] = False
    routed_scaling_factor: float = 1

    # Attention.
    num_attention_heads: Annotated[_Positive, _named("num_attention_heads", "n_heads")]
    num_key_value_heads: Annotated[
        _Size, _named("num_key_value_heads", "num_attention_groups", "attn_config.kv_n_heads")
    ] = 0
    head_dim: Annotated[_Size, _named("head_dim", "attention_head_dim")] = 0
    num_global_key_value_heads: _Size = 0  # of the layers that have no window, as is the next
    global_head_dim: _Size = 0
    swa_num_key_value_heads: _Size = 0  # of those that have one, as is the next
    swa_head_dim: _Size = 0
    per_layer_config: dict[int, Heads] = {}
    num_kv_shared_layers: _Layers = 0  # the last ones, which read earlier layers' caches
    window: Annotated[
        int, Field(lt=1 << 31), _Largest, _named("sliding_window", "attention_chunk_size", "window_size")
    ] = 0
    partial_rotary_factor: Annotated[
        float, Field(ge=0, le=1), _named("partial_rotary_factor", "rope_parameters.partial_rotary_factor")
    ] = 1
    q_lora_rank: _Size = 0
    kv_lora_rank: _Size = 0
    qk_nope_head_dim: _Size = 0
    qk_rope_head_dim: _Size = 0
    v_head_dim: _Size = 0
    has_output_gate: Annotated[bool, _named("mla_use_output_gate", "attn_output_gate")] = False
    compress_ratios: list[_Size] = []
    kv_source_layer_ids: list[int] = []  # if given, only these keep compressed tokens
    o_groups: _Positive = 1
    o_lora_rank: _Size = 0

    # The index by which sparse attention chooses tokens.
    index_n_heads: _Size = 0
    index_head_dim: Annotated[
        _Size, _named("index_head_dim", "indexer_head_dim", "sparse_attention_config.sparse_index_dim")
    ] = 0
    indexed_together: Annotated[_Positive, _named("index_kpool", "indexer_compress_ratio")] = 1  # tokens
    indexer_types: Annotated[
        list[str] | list[int], _named("indexer_types", "sparse_attention_config.sparse_attention_freq")
    ] = []

    # Mamba, linear attention and convolutions.
    delta_heads: Annotated[_Size, _named("linear_attn_config.num_heads", "linear_num_heads")] = 0
    delta_head_dim: Annotated[_Size, _named("linear_attn_config.head_dim", "linear_head_dim")] = 0
    has_full_rank_gate: Annotated[bool, _named("linear_attn_config.use_full_rank_gate")] = False
    state_heads: Annotated[_Size, _named("mamba_num_heads", "mamba_n_heads", "linear_num_value_heads")] = 0
    state_head_dim: Annotated[_Size, _named("mamba_head_dim", "mamba_d_head", "linear_value_head_dim")] = 0
    state_size: Annotated[_Size, _named("ssm_state_size", "mamba_d_state", "linear_key_head_dim")] = 0
    state_groups: Annotated[_Size, _named("mamba_n_groups", "n_groups", "linear_num_key_heads")] = 1

    # Tables of n-grams: DeepSeek's, and Qwen's.
    engram_num_embeddings: list[_Size] = []
    engram_head_dim: _Size = 0
    ple_layer_ids: list[int] = []
    ple_embed_dim: _Size = 0
    ple_embedding_dtype: str = ""
    ngram_vocab_size_base: _Size = 0

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Return the config that these keys make, or raise ValueError.

        The keys of a nested language model win over its wrapper's, but for one: the wrapper has the output layer.
        """
        merged = {key: value for level in levels(values) for key, value in _without_empty(level).items()}
        merged |= _without_empty({"tie_word_embeddings": values.get("tie_word_embeddings")})
        merged |= _listed_by_layer(merged)
        try:
            return cls.model_validate(merged)
        except ValidationError as error:
            problems = {}
            for detail in error.errors():
                is_missing = detail["type"] == "missing" and len(detail["loc"]) == 1
                problems[detail["loc"][0]] = "is missing" if is_missing else f"is unusable ({detail['msg'].lower()})"
            raise ValueError(", ".join(f"{key} {problem}" for key, problem in problems.items())) from None

    @functools.cached_property
    def quantization(self) -> Quantization:
        dtype = torch.float16 if self.dtype == "float16" else torch.bfloat16
        return Quantization(self.quantization_config, dtype, self.model_type, self.expert_dtype)

    @property
    def longest_context(self) -> int:
        """The most tokens that the model takes, or zero if the config does not say."""
        return max(self.max_position_embeddings, int(self.rope.original_max_position_embeddings * self.rope.factor))


def levels(values: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yield a config, and then its nested language model's."""
    yield values
    for key in _LANGUAGE_MODEL:
        if isinstance(values.get(key), Mapping):
            yield from levels(values[key])


def _listed_by_layer(values: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return as lists the sizes of experts that entries for single layers give, as pruned models' configs have them."""
    blocks = values.get("block_configs")
    entries = dict(enumerate(blocks)) if isinstance(blocks, list) else values.get("per_layer_config")
    if not isinstance(entries, Mapping):
        return {}
    by_layer = {int(index): entry for index, entry in entries.items() if isinstance(entry, Mapping)}
    lists = {}
    for key in (*_EXPERTS, *_TOP_K, *_EXPERT_INTERMEDIATE, *_SHARED_INTERMEDIATE):
        if any(entry.get(key) for entry in by_layer.values()):
            lists[key] = [by_layer.get(index, {}).get(key) or values.get(key, 0) for index in range(MOST_LAYERS)]
    kinds = [entry.get("block_type") for entry in by_layer.values()]
    if kinds and all(kinds) and "hybrid_override_pattern" not in values:
        lists["layers_block_type"] = values.get("layers_block_type", kinds)
    return lists


def _without_empty(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config without its empty keys, at any depth. The quantizer's own are left as they are."""
    return {
        key: _without_empty(value) if isinstance(value, Mapping) and key not in _QUANTIZATION else value
        for key, value in values.items()
        if value not in (None, {}, [], "")
    }


def quantization_config_of(config: Any) -> dict[str, Any]:
    """Return the quantization_config of a transformers config, or else that of its language model."""
    candidates = (getattr(level, key, None) for level in (config, config.get_text_config()) for key in _QUANTIZATION)
    values: Any = next(filter(None, candidates), {})
    return dict(values) if isinstance(values, Mapping) else values.to_dict()
