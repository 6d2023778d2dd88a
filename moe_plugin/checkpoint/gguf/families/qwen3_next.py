"""Qwen3-Next. The converter adds 1 to its norms, and takes the input projection of linear attention apart."""

from typing import ClassVar

import torch

from moe_plugin.checkpoint.gguf.dense.reader import Reader
from moe_plugin.checkpoint.gguf.families.base import (
    Family,
    Names,
    Tensors,
    has_experts,
    linear,
    log_of_decay,
    mlp,
    reordered,
    within,
)
from moe_plugin.checkpoint.gguf.families.qwen3 import full_attention


class Qwen3Next(Family):
    architectures: ClassVar[tuple[str, ...]] = ("qwen3next",)
    names: ClassVar = {"qwen3_next": Names()}
    has_mtp = True

    def layer(self, block: Reader, index: int) -> Tensors:
        tensors = self.around_the_blocks(block)
        if block.has("ssm_out.weight"):
            tensors |= within("linear_attn", self.linear_attention(block))
        else:
            tensors |= within("self_attn", self.full_attention(block))
        return tensors | within("mlp", _moe(block) if has_experts(block) else mlp(block))

    def around_the_blocks(self, block: Reader) -> Tensors:
        """Return the tensors that come before a layer's attention and before its MLP, which here are two norms."""
        return self.norms(block, input_layernorm="attn_norm", post_attention_layernorm="post_attention_norm")

    def full_attention(self, block: Reader) -> Tensors:
        return full_attention(self, block)

    def mtp_layer(self, block: Reader, index: int, number: int) -> Tensors:
        """Return an MTP layer. The first one's block also has what all of them share."""
        tensors = within(f"layers.{number}", self.layer(block, index))
        if number == 0:
            tensors |= self.norms(block, pre_fc_norm_embedding="nextn.enorm", pre_fc_norm_hidden="nextn.hnorm")
            tensors |= self.around_the_mtp_layers(block)
        return within("mtp", tensors)

    def around_the_mtp_layers(self, block: Reader) -> Tensors:
        """Return the tensors that all MTP layers share: the projection before them, and the norm after them."""
        return linear(block, "fc", "nextn.eh_proj") | self.norms(block, norm="nextn.shared_head_norm")

    def norm(self, block: Reader, name: str) -> torch.Tensor:
        return block.values(f"{name}.weight") - 1

    def linear_attention(self, block: Reader) -> Tensors:
        return {
            **self.input_projections(block),
            "conv1d.weight": block.values("ssm_conv1d.weight")[:, None],
            "A_log": log_of_decay(block.values("ssm_a")),
            "dt_bias": block.take("ssm_dt.bias"),
            "norm.weight": block.take("ssm_norm.weight"),
            "out_proj.weight": block.take("ssm_out.weight"),
        }

    def input_projections(self, block: Reader) -> Tensors:
        """Return `in_proj_qkvz`, whose rows go by key head, and `in_proj_ba`. Early files have the first whole."""
        tensors = linear(block, "in_proj_ba", "ssm_ba")
        if block.has("ssm_in.weight"):
            return tensors | linear(block, "in_proj_qkvz", "ssm_in")
        heads = self.config["linear_num_key_heads"]
        key_rows = heads * self.config["linear_key_head_dim"]
        value_rows = self.config["linear_num_value_heads"] * self.config["linear_value_head_dim"]
        sizes = [key_rows, key_rows, value_rows, value_rows]
        parts = torch.arange(sum(sizes), device="cpu").split(sizes)
        order = torch.cat([rows.view(heads, -1) for rows in parts], dim=1).flatten()
        joined = torch.cat([block.take("attn_qkv.weight"), block.take("attn_gate.weight")])
        return tensors | {"in_proj_qkvz.weight": reordered(joined, order)}


def _moe(block: Reader) -> Tensors:
    return {
        **linear(block, "gate", "ffn_gate_inp"),
        **within("shared_expert", mlp(block, "_shexp")),
        "shared_expert_gate.weight": block.values("ffn_gate_inp_shexp.weight").view(1, -1),
    }
