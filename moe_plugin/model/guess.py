"""Stands in for the tensors of a model that has no headers, and that transformers cannot build."""

from moe_plugin.model.architecture import Architecture
from moe_plugin.model.config import Config
from moe_plugin.model.skeleton import Shapes

_MERGED_PATCHES = 4


def language_model(model: Architecture) -> Shapes:
    """Each block is one matrix, under the name that the rules for quantizing it most often have."""
    config, hidden = model.config, model.config.hidden_size
    shapes: Shapes = {"model.embed_tokens.weight": (config.vocab_size, hidden)}
    if not config.tie_word_embeddings:
        shapes["lm_head.weight"] = (config.vocab_size, hidden)
    for index, layer in enumerate(model.layers):
        mlp = "mlp.shared_experts" if layer.is_moe else "mlp"
        experts = model.experts_of(index)
        rows = {
            "self_attn.q_proj": layer.mixer.guessed_weights // hidden,
            f"{mlp}.up_proj": (len(model.mlp_inputs) + 1) * layer.intermediate,
            "mlp.gate": (experts.count + 2 * config.latent_width) * layer.is_moe,
        }
        shapes |= {f"model.layers.{index}.{name}.weight": (size, hidden) for name, size in rows.items() if size}
        if layer.is_moe:
            for name, shape in experts.matrices.items():
                shapes[f"model.layers.{index}.mlp.experts.0.{name}_proj.weight"] = shape
    return shapes


def tower_bytes(config: Config) -> int:
    """It is taken for a plain transformer, whose output is merged a few patches at a time."""
    if not (vision := config.vision):
        return 0
    layer = vision.width * (4 * vision.width + 2 * (vision.intermediate or 4 * vision.width))
    merged = _MERGED_PATCHES * vision.width
    return 2 * (vision.layers * layer + merged * (merged + config.hidden_size))


def table_bytes(config: Config) -> int:
    """DeepSeek's are in fp8, with a byte of scale for each 32."""
    engram = sum(config.engram_num_embeddings) * config.engram_head_dim * 33 // 32
    return engram + qwen_table_bytes(
        config, len(config.ple_layer_ids) * config.ngram_vocab_size_base * config.ple_embed_dim
    )


def qwen_table_bytes(config: Config, weights: int) -> int:
    return weights * {"float8_e4m3fn": 16, "nvfp4": 9}.get(config.ple_embedding_dtype, 32) // 16
