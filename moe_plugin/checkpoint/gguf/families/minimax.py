"""MiniMax-M2. The converter only renames its tensors."""

from typing import ClassVar

from moe_plugin.checkpoint.gguf.dense.reader import Reader
from moe_plugin.checkpoint.gguf.families.base import Family, Names, Tensors, linear, within


class MiniMax(Family):
    architectures = ("minimax-m2",)
    names: ClassVar = {"minimax_m2": Names()}

    def layer(self, block: Reader, index: int) -> Tensors:
        attention = self.attention(block) | self.norms(block, q_norm="attn_q_norm", k_norm="attn_k_norm")
        return {
            **self.norms(block, input_layernorm="attn_norm", post_attention_layernorm="ffn_norm"),
            **within("self_attn", attention),
            **linear(block, "block_sparse_moe.gate", "ffn_gate_inp"),
            "block_sparse_moe.e_score_correction_bias": block.take("exp_probs_b.bias"),
        }
