"""The kinds of attention, and what stands in for it: their matrices, and what they keep of a request."""

from dataclasses import dataclass

from moe_plugin.checkpoint.config import Config, KimiDeltaAttention

Matrices = dict[str, tuple[int, int]]  # rows and columns, by the name of the module

_CONVOLUTION_INPUTS = 3  # that a state keeps


@dataclass(frozen=True)
class Mixer:
    """Sizes count elements. Ranks divide the heads and the state; each has at least one head."""

    matrices: Matrices
    heads: int = 1
    kept: int = 0  # for each head and token
    windowed: int = 0  # the same, but only within the window
    state: int = 0  # of fp32, for each request
    unpacked: int = 0  # what a cached token becomes during a prefill
    uncompressed: int = 0  # of fp32, for each token that waits to be compressed


def attention(config: Config, is_windowed: bool) -> Mixer:
    hidden, heads = config.hidden_size, config.num_attention_heads
    cached_heads, size = config.num_key_value_heads or heads, config.head_dim or hidden // heads
    is_gated = config.has_output_gate or config.model_type == "qwen3_next"
    matrices = {
        "q_proj": ((1 + is_gated) * heads * size, hidden),
        "k_proj": (cached_heads * size, hidden),
        "v_proj": (cached_heads * size, hidden),
        "o_proj": (hidden, heads * size),
    }
    return Mixer(matrices, cached_heads, **{"windowed" if is_windowed and config.window > 0 else "kept": 2 * size})


def latent_attention(config: Config) -> Mixer:
    hidden, heads, rank = config.hidden_size, config.num_attention_heads, config.q_lora_rank
    queries, values = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim), heads * config.v_head_dim
    cached, unpacked = config.kv_lora_rank + config.qk_rope_head_dim, heads * config.qk_nope_head_dim + values
    matrices = {
        **({"q_a_proj": (rank, hidden), "q_b_proj": (queries, rank)} if rank else {"q_proj": (queries, hidden)}),
        "kv_a_proj_with_mqa": (cached, hidden),
        "kv_b_proj": (unpacked, config.kv_lora_rank),
        "g_proj": (values * config.has_output_gate, hidden),
        "o_proj": (hidden, values),
    }
    return Mixer(matrices | _indexer(config), kept=cached + config.index_head_dim, unpacked=unpacked)


def compressed_attention(config: Config, ratio: int) -> Mixer:
    """DeepSeek-V4 keeps a window, and an entry for each `ratio` tokens. With 4, entries overlap and have an index."""
    hidden, size, outputs = config.hidden_size, config.head_dim, config.o_groups * config.o_lora_rank
    queries, entry = config.num_attention_heads * size, size + config.index_head_dim * (ratio == 4)
    matrices = {
        "q_a_proj": (config.q_lora_rank, hidden),
        "q_b_proj": (queries, config.q_lora_rank),
        "kv_a_proj": (size, hidden),
        "o_a_proj": (outputs, queries // config.o_groups),
        "o_b_proj": (hidden, outputs),
        "compressor": ({0: 0, 4: 4}.get(ratio, 2) * entry, hidden),
    }
    return Mixer(
        matrices | (_indexer(config) if ratio == 4 else {}),
        kept=ratio and -(-entry // ratio),
        windowed=size,
        uncompressed=matrices["compressor"][0],
    )


def _indexer(config: Config) -> Matrices:
    return {"indexer.q_b_proj": (config.index_n_heads * config.index_head_dim, config.q_lora_rank)}


def recurrence(config: Config) -> Mixer:
    """Mamba-2 and the gated delta rule have the same sizes."""
    hidden, inner = config.hidden_size, config.state_heads * config.state_head_dim
    convolved = inner + 2 * config.state_groups * config.state_size
    matrices = {"in_proj": (inner + convolved + config.state_heads, hidden), "out_proj": (hidden, inner)}
    return Mixer(matrices, state=inner * config.state_size + _CONVOLUTION_INPUTS * convolved // 2)


def kimi_delta_attention(delta: KimiDeltaAttention, hidden: int) -> Mixer:
    size, inner = delta.head_dim, delta.num_heads * delta.head_dim
    matrices = {f"{name}_proj": (inner, hidden) for name in ("qkvg" if delta.use_full_rank_gate else "qkv")}
    for name in "f" if delta.use_full_rank_gate else "fg":
        matrices |= {f"{name}_a_proj": (size, hidden), f"{name}_b_proj": (inner, size)}
    matrices |= {"b_proj": (delta.num_heads, hidden), "o_proj": (hidden, inner)}
    return Mixer(matrices, state=inner * size + _CONVOLUTION_INPUTS * 3 * inner // 2)
