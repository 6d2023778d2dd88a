"""Qwen3-MoE. The converter only renames its tensors."""

from typing import ClassVar

from moe_plugin.checkpoint.gguf.dense.reader import Reader
from moe_plugin.checkpoint.gguf.families.base import Family, Names, Tensors, has_experts, linear, mlp, within


class Qwen3(Family):
    architectures = ("qwen3moe",)
    names: ClassVar = {"qwen3_moe": Names()}

    def layer(self, block: Reader, index: int) -> Tensors:
        return {
            **self.norms(block, input_layernorm="attn_norm", post_attention_layernorm="ffn_norm"),
            **within("self_attn", full_attention(self, block)),
            **within("mlp", linear(block, "gate", "ffn_gate_inp") if has_experts(block) else mlp(block)),
        }


def full_attention(family: Family, block: Reader) -> Tensors:
    """Return Qwen's attention, which has a norm for q and one for k."""
    has_bias = family.config.get("attention_bias", False)
    projections = family.attention(block, has_bias, has_output_bias=has_bias)
    return projections | family.norms(block, q_norm="attn_q_norm", k_norm="attn_k_norm")
