"""GLM-4.5, 4.6 and 4.7. The converter only renames their tensors."""

from typing import ClassVar

from moe_plugin.checkpoint.gguf.dense.reader import Reader
from moe_plugin.checkpoint.gguf.families.base import Family, Names, Tensors, within
from moe_plugin.checkpoint.gguf.families.deepseek import feed_forward


class Glm4(Family):
    architectures = ("glm4moe",)
    names: ClassVar = {"glm4_moe": Names()}
    has_mtp = True

    def layer(self, block: Reader, index: int) -> Tensors:
        attention = self.attention(block, self.config.get("attention_bias", False))
        if self.config.get("use_qk_norm"):
            attention |= self.norms(block, q_norm="attn_q_norm", k_norm="attn_k_norm")
        return {
            **self.norms(block, input_layernorm="attn_norm", post_attention_layernorm="post_attention_norm"),
            **within("self_attn", attention),
            **within("mlp", feed_forward(block, self.config.get("n_shared_experts"))),
        }
