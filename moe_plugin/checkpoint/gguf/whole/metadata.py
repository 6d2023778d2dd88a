"""Checks a model's config against a GGUF file's metadata.

A fine-tune has its parent's shapes, but may have another rotary base, say. With the parent's config it would give wrong
answers and no error. The context and its scaling are not compared, since they are the user's to choose.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from moe_plugin.checkpoint.gguf.file import GgufIndex

# Each key of the metadata, after the architecture's name, with what configs call it.
_KEYS = {
    "embedding_length": ("hidden_size",),
    "attention.head_count": ("num_attention_heads",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.indexer.top_k": ("index_topk", "indexer_budget"),
    "expert_count": ("num_local_experts", "num_experts", "n_routed_experts"),
    "expert_used_count": ("num_experts_per_tok", "top_k_experts"),
    "expert_group_count": ("n_group",),
    "expert_group_used_count": ("topk_group",),
    "expert_weights_scale": ("routed_scaling_factor",),
    "rope.freq_base": ("rope_theta",),
    "embedding_scale": ("embedding_multiplier",),
    "residual_scale": ("residual_multiplier",),
    "attention.scale": ("attention_multiplier",),
    "logit_scale": ("logits_scaling",),
}


def language_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of a config's language model, which may be nested in that of a wrapper."""
    values = {**config, **(config.get("text_config") or {})}
    if "tie_word_embeddings" in config:  # the wrapper has the head
        values["tie_word_embeddings"] = config["tie_word_embeddings"]
    rope = values.get("rope_parameters") or {}
    return {"rope_theta": rope.get("full_attention", rope).get("rope_theta"), **values}


def layer_count(config: Mapping[str, Any]) -> int:
    """Return the number of a language model's layers, without any for multi-token prediction."""
    return config.get("num_hidden_layers") or len(config["layers_block_type"])


def check(file: GgufIndex, config: Mapping[str, Any]) -> None:
    """Raise unless the config has the numbers with which the file was converted."""
    for name, in_file, in_config in _differences(file, language_config(config)):
        raise file.error(f"has {in_file:g} for {name}, and the model's config has {in_config:g}.")


def _differences(file: GgufIndex, config: Mapping[str, Any]) -> Iterator[tuple[str, float, float]]:
    if file.layer_counts and layer_count(config) not in file.layer_counts:
        yield "the number of layers", min(file.layer_counts), layer_count(config)
    for key, names in _KEYS.items():
        in_file = file.field(f"{file.architecture}.{key}")
        for name in names:
            in_config = config.get(name)
            are_numbers = isinstance(in_file, int | float) and isinstance(in_config, int | float)
            if are_numbers and not math.isclose(in_file, config[name], rel_tol=1e-5):  # the file's is in fp32
                yield name, in_file, config[name]
    rows = file.tensors["token_embd.weight"].shape[:1]
    size = config.get("vocab_size")
    may_have_fewer = file.architecture == "gemma4"
    if rows and size and (rows[0] > size or (rows[0] < size and not may_have_fewer)):
        yield "vocab_size", rows[0], size
