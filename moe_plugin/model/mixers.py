"""The kinds of attention, and what stands in for it, by what they keep of a request."""

import dataclasses
from dataclasses import dataclass

from moe_plugin.model.config import Config, Heads
from moe_plugin.util.rounding import ceil_div

_CONVOLUTION_INPUTS = 3  # that a state keeps
_INDEX_SCALE_BYTES = 4
_CHUNKED_COPIES = 7.5  # of the values, that the kernels of a chunked recurrence hold at once, by a rehearsal


@dataclass(frozen=True)
class Mixer:
    """The sizes of a layer's attention, or of what stands in for it. They count elements.

    Ranks divide the heads and the state, and each rank has at least one head.
    """

    outputs: int = 0  # of all its matrices, for a token
    scratch: int = 0  # the most that it holds at once for a token, if that is more than twice its outputs
    guessed_weights: int = 0  # for a model whose tensors are unknown
    heads: int = 1  # of the KV cache
    kept: int = 0  # in the KV cache, for each head and token
    windowed: int = 0  # the same, but only within the window
    index_bytes: int = 0  # for each token, on every rank, whatever the cache's type
    state: int = 0  # of fp32, for each request
    unpacked: int = 0  # what a cached token becomes during a prefill
    absorbed: int = 0  # what it holds at once for a token, if a prefill reads the cache without unpacking it
    rearranged: int = 0  # weights that the engine keeps a second copy of
    rotated: int = 0  # of a head, by position
    uncompressed: int = 0  # of fp32, for each token that waits to be compressed

    def twice(self) -> "Mixer":
        """Return the sizes of two of these that run one after the other."""
        sums = ("guessed_weights", "kept", "windowed", "index_bytes", "state", "rearranged", "uncompressed")
        return dataclasses.replace(self, **{name: 2 * getattr(self, name) for name in sums})


def attention(config: Config, index: int, is_windowed: bool) -> Mixer:
    """Return the sizes of ordinary attention, whose heads may share keys and values."""
    hidden = config.hidden_size
    heads = config.num_attention_heads
    of_layer = config.per_layer_config.get(index) or Heads(
        num_key_value_heads=config.swa_num_key_value_heads if is_windowed else config.num_global_key_value_heads,
        head_dim=config.swa_head_dim if is_windowed else config.global_head_dim,
    )
    cached_heads = of_layer.num_key_value_heads or config.num_key_value_heads or heads
    size = of_layer.head_dim or config.head_dim or hidden // heads
    is_gated = config.has_output_gate or config.model_type.startswith(("qwen3_next", "qwen3_5", "qwen4"))
    gate_heads = heads if is_gated else 0
    inputs = (heads + gate_heads + 2 * cached_heads) * size
    shares_a_cache = index + config.num_kv_shared_layers >= config.num_hidden_layers > index
    cached = 0 if shares_a_cache else 2 * size
    has_window = is_windowed and config.window > 0
    return Mixer(
        outputs=inputs + hidden,
        guessed_weights=hidden * (inputs + heads * size),
        heads=cached_heads,
        kept=0 if has_window else cached,
        windowed=cached if has_window else 0,
        index_bytes=_index_bytes(config, index, 2 * config.index_head_dim),
        rotated=int(size * config.partial_rotary_factor),
    )


def latent_attention(config: Config, index: int) -> Mixer:
    """Return the sizes of multi-head latent attention (MLA)."""
    hidden = config.hidden_size
    heads = config.num_attention_heads
    rank = config.q_lora_rank
    queries = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim) + config.index_n_heads * config.index_head_dim
    cached = config.kv_lora_rank + config.qk_rope_head_dim
    values = heads * config.v_head_dim
    unpacked = heads * config.qk_nope_head_dim + values
    gate = values if config.has_output_gate else 0
    weights = hidden * (rank + cached + gate + values) + queries * (rank or hidden) + unpacked * config.kv_lora_rank
    return Mixer(
        outputs=rank + queries + cached + unpacked + gate + hidden,
        guessed_weights=weights,
        kept=cached,
        index_bytes=_index_bytes(config, index, config.index_head_dim + _INDEX_SCALE_BYTES),  # in fp8
        unpacked=unpacked,
        absorbed=rank + queries + cached + heads * (cached + 2 * config.kv_lora_rank) + values,
        rotated=config.qk_rope_head_dim,
        rearranged=unpacked * config.kv_lora_rank,
    )


def _index_bytes(config: Config, index: int, entry: int) -> int:
    """Return the bytes that sparse attention's index keeps for a token, if one of its entries has that many."""
    kinds = config.layer_types
    lacks_one = config.indexer_types[index : index + 1] in (["shared"], [0]) or (
        "indexed_attention" in kinds and kinds[index] == "full_attention"
    )
    return ceil_div(entry, config.indexed_together) if config.index_head_dim and not lacks_one else 0


def compressed_attention(config: Config, index: int, ratio: int) -> Mixer:
    """Return the sizes of DeepSeek-V4's attention, which keeps a window, and an entry for each `ratio` tokens.

    With a ratio of 4, entries overlap and have an index. In V4.1 only some layers keep entries, and those always have
    an index.
    """
    hidden = config.hidden_size
    size = config.head_dim
    rank = config.q_lora_rank
    sources = config.kv_source_layer_ids
    if sources and index not in sources:
        ratio = 0
    is_indexed = index in sources or ratio == 4
    index_size = config.index_head_dim if is_indexed else 0
    entry = size + index_size
    values = config.num_attention_heads * size
    queries = values + config.index_n_heads * index_size
    compressor = {0: 0, 4: 4}.get(ratio, 2) * entry
    output_rank = config.o_groups * config.o_lora_rank
    weights = hidden * (rank + size + compressor + output_rank) + queries * rank + values * config.o_lora_rank
    return Mixer(
        outputs=rank + queries + size + compressor + output_rank + hidden,
        guessed_weights=weights,
        kept=ceil_div(entry, ratio) if ratio else 0,
        windowed=size,
        rotated=config.qk_rope_head_dim,
        uncompressed=0 if sources else compressor,
    )


def recurrence(config: Config) -> Mixer:
    """Return the sizes of Mamba-2 or of the gated delta rule, which are the same."""
    hidden = config.hidden_size
    inner = config.state_heads * config.state_head_dim
    convolved = inner + 2 * config.state_groups * config.state_size
    inputs = inner + convolved + config.state_heads
    state = inner * config.state_size + _CONVOLUTION_INPUTS * convolved // 2
    scratch = inputs + convolved + int(_CHUNKED_COPIES * inner)
    return Mixer(outputs=inputs + hidden, scratch=scratch, guessed_weights=hidden * (inputs + inner), state=state)


def delta_attention(config: Config) -> Mixer:
    """Return the sizes of Kimi's linear attention.

    Other linear attention keeps no more, and has the heads of the model's own attention.
    """
    hidden = config.hidden_size
    heads = config.delta_heads or config.num_attention_heads
    size = config.delta_head_dim or config.head_dim or hidden // heads
    inner = heads * size
    if config.model_type.startswith("bailing"):
        low_rank_gates = 0
    elif config.has_full_rank_gate:
        low_rank_gates = 1
    else:
        low_rank_gates = 2
    weights = hidden * (inner * (6 - low_rank_gates) + heads) + low_rank_gates * size * (hidden + inner)
    state = inner * size + _CONVOLUTION_INPUTS * 3 * inner // 2
    return Mixer(outputs=5 * inner + hidden, guessed_weights=weights, state=state)


def convolution(config: Config) -> Mixer:
    """Return the sizes of a short convolution that stands in for attention."""
    hidden = config.hidden_size
    return Mixer(outputs=4 * hidden, guessed_weights=4 * hidden * hidden, state=_CONVOLUTION_INPUTS * hidden // 2)
