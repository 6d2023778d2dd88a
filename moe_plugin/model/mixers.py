"""The kinds of attention, and what stands in for it, by what they keep of a request."""

import dataclasses
from dataclasses import dataclass

from moe_plugin.model.config import Config, Heads

_CONVOLUTION_INPUTS = 3  # that a state keeps
_INDEX_SCALE_BYTES = 4


@dataclass(frozen=True)
class Mixer:
    """Sizes count elements. Ranks divide the heads and the state; each has at least one head."""

    outputs: int = 0  # of all its matrices, for a token
    guessed_weights: int = 0  # for a model whose tensors are unknown
    heads: int = 1
    kept: int = 0  # for each head and token
    windowed: int = 0  # the same, but only within the window
    index_bytes: int = 0  # for each token, on every rank, whatever the cache's type
    state: int = 0  # of fp32, for each request
    unpacked: int = 0  # what a cached token becomes during a prefill
    rearranged: int = 0  # weights that the engine keeps a second copy of
    rotated: int = 0  # of a head, by position
    uncompressed: int = 0  # of fp32, for each token that waits to be compressed

    def twice(self) -> "Mixer":
        """Two of them that run one after the other."""
        sums = ("guessed_weights", "kept", "windowed", "index_bytes", "state", "rearranged", "uncompressed")
        return dataclasses.replace(self, **{name: 2 * getattr(self, name) for name in sums})


def attention(config: Config, index: int, is_windowed: bool) -> Mixer:
    hidden, heads = config.hidden_size, config.num_attention_heads
    own = config.per_layer_config.get(index) or Heads(
        num_key_value_heads=config.swa_num_key_value_heads if is_windowed else config.num_global_key_value_heads,
        head_dim=config.swa_head_dim if is_windowed else config.global_head_dim,
    )
    cached_heads = own.num_key_value_heads or config.num_key_value_heads or heads
    size = own.head_dim or config.head_dim or hidden // heads
    is_gated = config.has_output_gate or config.model_type.startswith(("qwen3_next", "qwen3_5", "qwen4"))
    inputs = ((1 + is_gated) * heads + 2 * cached_heads) * size
    shares_a_cache = index + config.num_kv_shared_layers >= config.num_hidden_layers > index
    return Mixer(
        inputs + hidden,
        hidden * (inputs + heads * size),
        cached_heads,
        rotated=int(size * config.partial_rotary_factor),
        index_bytes=_index_bytes(config, index, 2 * config.index_head_dim),
        **{"windowed" if is_windowed and config.window > 0 else "kept": 0 if shares_a_cache else 2 * size},
    )


def latent_attention(config: Config, index: int) -> Mixer:
    hidden, heads, rank = config.hidden_size, config.num_attention_heads, config.q_lora_rank
    queries = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim) + config.index_n_heads * config.index_head_dim
    cached, values = config.kv_lora_rank + config.qk_rope_head_dim, heads * config.v_head_dim
    unpacked, gate = heads * config.qk_nope_head_dim + values, values * config.has_output_gate
    return Mixer(
        rank + queries + cached + unpacked + gate + hidden,
        hidden * (rank + cached + gate + values) + queries * (rank or hidden) + unpacked * config.kv_lora_rank,
        kept=cached,
        index_bytes=_index_bytes(config, index, config.index_head_dim + _INDEX_SCALE_BYTES),  # in fp8
        unpacked=unpacked,
        rotated=config.qk_rope_head_dim,
        rearranged=unpacked * config.kv_lora_rank,
    )


def _index_bytes(config: Config, index: int, entry: int) -> int:
    kinds = config.layer_types
    lacks_one = config.indexer_types[index : index + 1] in (["shared"], [0]) or (
        "indexed_attention" in kinds and kinds[index] == "full_attention"
    )
    return -(-entry // config.indexed_together) if config.index_head_dim and not lacks_one else 0


def compressed_attention(config: Config, index: int, ratio: int) -> Mixer:
    """DeepSeek-V4 keeps a window, and an entry for each `ratio` tokens. With 4, entries overlap and have an index.

    In V4.1 only some layers keep entries, and those always have an index.
    """
    hidden, size, rank, sources = config.hidden_size, config.head_dim, config.q_lora_rank, config.kv_source_layer_ids
    ratio *= index in sources or not sources
    is_indexed = index in sources or ratio == 4
    entry, values = size + config.index_head_dim * is_indexed, config.num_attention_heads * size
    queries = values + config.index_n_heads * config.index_head_dim * is_indexed
    compressor, low = {0: 0, 4: 4}.get(ratio, 2) * entry, config.o_groups * config.o_lora_rank
    return Mixer(
        rank + queries + size + compressor + low + hidden,
        hidden * (rank + size + compressor + low) + queries * rank + values * config.o_lora_rank,
        kept=ratio and -(-entry // ratio),
        windowed=size,
        rotated=config.qk_rope_head_dim,
        uncompressed=0 if sources else compressor,
    )


def recurrence(config: Config) -> Mixer:
    """Mamba-2 and the gated delta rule have the same sizes."""
    hidden, inner = config.hidden_size, config.state_heads * config.state_head_dim
    convolved = inner + 2 * config.state_groups * config.state_size
    inputs, state = inner + convolved + config.state_heads, inner * config.state_size
    return Mixer(inputs + hidden, hidden * (inputs + inner), state=state + _CONVOLUTION_INPUTS * convolved // 2)


def delta_attention(config: Config) -> Mixer:
    """Kimi's. Other linear attention keeps no more, and has the heads of the model's own attention."""
    hidden, heads = config.hidden_size, config.delta_heads or config.num_attention_heads
    size = config.delta_head_dim or config.head_dim or hidden // heads
    inner = heads * size
    low_rank_gates = 0 if config.model_type.startswith("bailing") else 2 - config.has_full_rank_gate
    weights = hidden * (inner * (6 - low_rank_gates) + heads) + low_rank_gates * size * (hidden + inner)
    return Mixer(5 * inner + hidden, weights, state=inner * size + _CONVOLUTION_INPUTS * 3 * inner // 2)


def convolution(config: Config) -> Mixer:
    hidden = config.hidden_size
    return Mixer(4 * hidden, 4 * hidden * hidden, state=_CONVOLUTION_INPUTS * hidden // 2)
