"""Guesses the tensors of a model that has no headers, and that transformers cannot build."""

from moe_plugin.model.architecture import Architecture
from moe_plugin.model.config import Config
from moe_plugin.model.skeleton import Shapes

_MERGED_PATCHES = 4


def language_model(model: Architecture) -> Shapes:
    """Return guessed shapes for the language model's tensors, with one routed expert in each MoE layer.

    A layer's attention is one matrix and so is its MLP, under the name that the rules for quantizing it most often
    have.
    """
    config = model.config
    hidden = config.hidden_size
    shapes: Shapes = {"model.embed_tokens.weight": (config.vocab_size, hidden)}
    if not config.tie_word_embeddings:
        shapes["lm_head.weight"] = (config.vocab_size, hidden)
    for index, layer in enumerate(model.layers):
        mlp = "mlp.shared_experts" if layer.is_moe else "mlp"
        experts = model.experts_of(index)
        rows = {
            "self_attn.q_proj": layer.mixer.guessed_weights // hidden,
            f"{mlp}.up_proj": (len(model.mlp_inputs) + 1) * layer.intermediate,
            "mlp.gate": (experts.count + 2 * config.latent_width) if layer.is_moe else 0,
        }
        shapes |= {f"model.layers.{index}.{name}.weight": (size, hidden) for name, size in rows.items() if size}
        if layer.is_moe:
            for name, shape in experts.matrices.items():
                shapes[f"model.layers.{index}.mlp.experts.0.{name}_proj.weight"] = shape
    return shapes


def encoder_bytes(config: Config) -> int:
    """Return the size of the vision encoder, as a plain transformer whose output is merged a few patches at a time."""
    vision = config.vision
    if not vision:
        return 0
    layer = vision.width * (4 * vision.width + 2 * (vision.intermediate or 4 * vision.width))
    merged = _MERGED_PATCHES * vision.width
    return 2 * (vision.layers * layer + merged * (merged + config.hidden_size))


def table_bytes(config: Config) -> int:
    """Return the size of the n-gram tables. DeepSeek's are in fp8, with a byte of scale for each 32."""
    engram_bytes = sum(config.engram_num_embeddings) * config.engram_head_dim * 33 // 32
    qwen_weights = len(config.ple_layer_ids) * config.ngram_vocab_size_base * config.ple_embed_dim
    return engram_bytes + qwen_table_bytes(config, qwen_weights)


def qwen_table_bytes(config: Config, weights: int) -> int:
    """Return the size of that many weights of Qwen's n-gram tables, in the type that the config gives them."""
    bytes_of_16 = {"float8_e4m3fn": 16, "nvfp4": 9}.get(config.ple_embedding_dtype, 32)
    return weights * bytes_of_16 // 16
