"""Mixtral, whose files call themselves Llama's. The converter permutes q and k."""

from typing import ClassVar

from moe_plugin.checkpoint.gguf.dense.reader import Reader
from moe_plugin.checkpoint.gguf.families.base import Family, Names, Tensors, linear, within


class Mixtral(Family):
    architectures = ("llama",)
    names: ClassVar = {"mixtral": Names()}

    def layer(self, block: Reader, index: int) -> Tensors:
        return {
            **self.norms(block, input_layernorm="attn_norm", post_attention_layernorm="ffn_norm"),
            **within("self_attn", self.attention(block, is_permuted=True)),
            **linear(block, "block_sparse_moe.gate", "ffn_gate_inp"),
        }
