"""Qwen3.5 and Qwen3.6. They are converted as Qwen3-Next is, and their value heads are reordered."""

from typing import ClassVar

import torch

from moe_plugin.checkpoint.gguf.dense.reader import Reader
from moe_plugin.checkpoint.gguf.families.base import IN_A_WRAPPER, Names, Tensors, reordered, two_matrices
from moe_plugin.checkpoint.gguf.families.qwen3_next import Qwen3Next

_BY_CHANNEL = ("in_proj_qkv.weight", "in_proj_z.weight", "conv1d.weight")  # whose last rows are the values' channels
_BY_HEAD = ("in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_bias")


class Qwen35(Qwen3Next):
    architectures: ClassVar[tuple[str, ...]] = ("qwen35moe",)
    names: ClassVar = {"qwen3_5_moe": IN_A_WRAPPER, "qwen3_5_moe_text": Names()}

    def input_projections(self, block: Reader) -> Tensors:
        heads = self.config["linear_num_value_heads"]
        channels = heads * self.config["linear_value_head_dim"]
        qkv, z = two_matrices(block, "attn_qkv_gate", ("attn_qkv", "attn_gate"), channels)
        b, a = two_matrices(block, "ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), heads)
        return {"in_proj_qkv.weight": qkv, "in_proj_z.weight": z, "in_proj_b.weight": b, "in_proj_a.weight": a}

    def linear_attention(self, block: Reader) -> Tensors:
        tensors = super().linear_attention(block)
        channels = self._original_order(self.config["linear_value_head_dim"])
        for name in _BY_CHANNEL:
            first = len(tensors[name]) - len(channels)
            tensors[name] = reordered(tensors[name], torch.cat([torch.arange(first, device="cpu"), first + channels]))
        for name in _BY_HEAD:
            tensors[name] = reordered(tensors[name], self._original_order(1))
        tensors["out_proj.weight"] = reordered(tensors["out_proj.weight"], channels, dimension=1)
        return tensors

    def _original_order(self, head_size: int) -> torch.Tensor:
        """Return where the file has each channel of the value heads.

        The original has all those of one key head together. The file has the first of each key head, then the second.
        """
        channels = torch.arange(self.config["linear_num_value_heads"] * head_size, device="cpu")
        return channels.view(-1, self.config["linear_num_key_heads"], head_size).transpose(0, 1).flatten()
