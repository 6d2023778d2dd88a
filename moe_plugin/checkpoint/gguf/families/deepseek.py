"""The models with DeepSeek-V3's latent attention, such as Kimi-K2 and GLM-5. The converter splits `kv_b_proj`."""

from typing import ClassVar

import torch

from moe_plugin.checkpoint.gguf.dense.reader import Reader
from moe_plugin.checkpoint.gguf.families.base import Family, Names, Tensors, has_experts, linear, mlp, within

_INDEXER = {
    "k_norm.weight": "k_norm.weight",
    "k_norm.bias": "k_norm.bias",
    "weights_proj.weight": "proj.weight",
    "wk.weight": "attn_k.weight",
    "wq_b.weight": "attn_q_b.weight",
}


class DeepSeek(Family):
    architectures = ("deepseek2", "deepseek32", "glm-dsa")
    names: ClassVar = {
        **dict.fromkeys(("deepseek_v3", "deepseek_v32", "kimi_k2", "glm4_moe_lite", "glm_moe_dsa"), Names()),
        "kimi_k25": Names("language_model.model", "language_model.lm_head"),
    }
    has_mtp = True

    def layer(self, block: Reader, index: int) -> Tensors:
        return {
            **self.norms(block, input_layernorm="attn_norm", post_attention_layernorm="ffn_norm"),
            **within("self_attn", self._latent_attention(block)),
            **within("self_attn.indexer", self._indexer(block, index)),
            **within("mlp", feed_forward(block, self.config.get("n_shared_experts"))),
        }

    def _latent_attention(self, block: Reader) -> Tensors:
        has_bias = self.config.get("attention_bias", False)
        if self.config.get("q_lora_rank"):
            query = linear(block, "q_a_proj", "attn_q_a", has_bias) | linear(block, "q_b_proj", "attn_q_b")
            query |= self.norms(block, q_a_layernorm="attn_q_a_norm")
        else:
            query = linear(block, "q_proj", "attn_q")
        return {
            **query,
            **linear(block, "kv_a_proj_with_mqa", "attn_kv_a_mqa", has_bias),
            **self.norms(block, kv_a_layernorm="attn_kv_a_norm"),
            "kv_b_proj.weight": self._key_value_projection(block),
            **linear(block, "o_proj", "attn_output", has_bias),
        }

    def _key_value_projection(self, block: Reader) -> torch.Tensor:
        """Return `kv_b_proj`, which has each head's keys and then its values.

        Early files have it whole. ik_llama.cpp's have the two halves beside it, in another arrangement.
        """
        if block.has("attn_kv_b.weight"):
            block.claimed.update(f"{block.prefix}attn_{half}_b.weight" for half in "kv")
            return block.take("attn_kv_b.weight")
        keys = block.values("attn_k_b.weight").mT
        values = block.values("attn_v_b.weight")
        return torch.cat([keys, values], dim=1).flatten(0, 1)

    def _indexer(self, block: Reader, index: int) -> Tensors:
        """Return the indexer of sparse attention. A layer that shares an earlier one's may have none."""
        if not self.config.get("index_topk"):
            return {}
        kinds = self.config.get("indexer_types") or ()
        may_share = index >= len(kinds) or kinds[index] == "shared"  # an MTP layer is not listed
        if kinds and may_share and not block.has("indexer.proj.weight"):
            return {}
        return {name: block.take(f"indexer.{stored}") for name, stored in _INDEXER.items()}


def feed_forward(block: Reader, shared_experts: int | None) -> Tensors:
    """Return a dense MLP, or else a router that has a bias for choosing, with any shared experts."""
    if not has_experts(block):
        return mlp(block)
    router = {**linear(block, "gate", "ffn_gate_inp"), "gate.e_score_correction_bias": block.take("exp_probs_b.bias")}
    return router | within("shared_experts", mlp(block, "_shexp")) if shared_experts else router
