"""Gemma-4. The converter moves the router's factors to the experts, and drops the rows of unused tokens."""

from typing import ClassVar

import torch

from moe_plugin.checkpoint.gguf.dense.matrix import FileMatrix
from moe_plugin.checkpoint.gguf.dense.reader import Reader
from moe_plugin.checkpoint.gguf.families.base import IN_A_WRAPPER, Family, Names, Tensors, linear, mlp, within

_NORMS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm": "post_ffw_norm",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}


class Gemma4(Family):
    architectures = ("gemma4",)
    names: ClassVar = {"gemma4": IN_A_WRAPPER, "gemma4_text": Names()}

    def layer(self, block: Reader, index: int) -> Tensors:
        if self.config.get("attention_k_eq_v") and self.config["layer_types"][index] == "full_attention":
            attention = linear(block, "q_proj", "attn_q") | linear(block, "k_proj", "attn_k")
            attention |= linear(block, "o_proj", "attn_output")
        else:
            attention = self.attention(block)
        attention |= self.norms(block, q_norm="attn_q_norm", k_norm="attn_k_norm")
        router = block.take("ffn_gate_inp.weight")
        return {
            **self.norms(block, **_NORMS),
            **within("self_attn", attention),
            **within("mlp", mlp(block)),
            "router.proj.weight": router,
            "router.scale": block.take("ffn_gate_inp.scale"),
            "router.per_expert_scale": torch.ones(len(router), dtype=torch.float32, device="cpu"),
            "layer_scalar": block.take("layer_output_scale.weight"),
        }

    def key_rows(self, block: Reader) -> int:
        """Return the rows of k, which differ by layer. Those of q are as many as the output's columns."""
        return (len(block.take("attn_qkv.weight")) - block.take("attn_output.weight").shape[1]) // 2

    def vocabulary(self, file: Reader, name: str) -> torch.Tensor:
        matrix = file.take(name)
        dropped = self.config["vocab_size"] - len(matrix)
        if dropped <= 0:
            return matrix
        zeros = matrix.zeros(dropped) if isinstance(matrix, FileMatrix) else matrix.new_zeros(dropped, matrix.shape[1])
        return torch.cat([matrix, zeros])
