"""gpt-oss. The converter only renames its dense tensors."""

from typing import ClassVar

from moe_plugin.checkpoint.gguf.dense.reader import Reader
from moe_plugin.checkpoint.gguf.families.base import Family, Names, Tensors, linear, within


class GptOss(Family):
    architectures = ("gpt-oss",)
    names: ClassVar = {"gpt_oss": Names()}

    def layer(self, block: Reader, index: int) -> Tensors:
        return {
            **self.norms(block, input_layernorm="attn_norm", post_attention_layernorm="post_attention_norm"),
            **within("self_attn", self.attention(block, has_bias=True, has_output_bias=True)),
            "self_attn.sinks": block.take("attn_sinks.weight"),
            **linear(block, "mlp.router", "ffn_gate_inp", has_bias=True),
        }
