"""Qwen3-MoE. The converter only renames its tensors."""

from typing import ClassVar

from moe_plugin.checkpoint.gguf.dense.reader import Reader
from moe_plugin.checkpoint.gguf.families.base import (
    Family,
    Names,
    Tensors,
    has_experts,
    linear,
    mlp,
    within,
)


class Qwen3(Family):
    architectures = ("qwen3moe",)
    names: ClassVar = {"qwen3_moe": Names()}

    def layer(self, block: Reader, index: int) -> Tensors:
        has_bias = self.config.get("attention_bias", False)
        attention = self.attention(block, has_bias, has_output_bias=has_bias)
        attention |= self.norms(block, q_norm="attn_q_norm", k_norm="attn_k_norm")
        return {
            **self.norms(block, input_layernorm="attn_norm", post_attention_layernorm="ffn_norm"),
            **within("self_attn", attention),
            **within("mlp", linear(block, "gate", "ffn_gate_inp") if has_experts(block) else mlp(block)),
        }
