"""Granite, with Mamba or without. The converter permutes q and k, and splits the shared MLP's input."""

from typing import ClassVar

import torch

from moe_plugin.checkpoint.gguf.dense.reader import Reader
from moe_plugin.checkpoint.gguf.families.base import Family, Names, Tensors, linear, within
from moe_plugin.checkpoint.gguf.families.nemotron import mamba


class Granite(Family):
    architectures = ("granitemoe", "granitehybrid")
    names: ClassVar = {"granitemoe": Names(), "granitemoeshared": Names(), "granitemoehybrid": Names()}

    def layer(self, block: Reader, index: int) -> Tensors:
        config = self.config
        tensors = self.norms(block, input_layernorm="attn_norm", post_attention_layernorm="ffn_norm")
        tensors |= linear(block, "block_sparse_moe.router.layer", "ffn_gate_inp")
        if block.has("ssm_in.weight"):
            mixer = mamba(block, config.get("mamba_proj_bias", False), config.get("mamba_conv_bias", True))
            tensors |= within("mamba", mixer)
        else:
            has_bias = config.get("attention_bias", False)
            tensors |= within("self_attn", self.attention(block, has_bias, has_bias, _is_permuted(block, index)))
        if config.get("shared_intermediate_size"):
            halves = [block.take(f"ffn_{name}_shexp.weight") for name in ("gate", "up")]
            tensors["shared_mlp.input_linear.weight"] = torch.cat(halves)
            tensors |= linear(block, "shared_mlp.output_linear", "ffn_down_shexp")
        return tensors


def _is_permuted(block: Reader, index: int) -> bool:
    """Return whether the converter has taken a layer for one of attention.

    With a transformers that has renamed the kinds of layer, it takes none for that, and gives each no heads.
    """
    heads = block.file.field("granitehybrid.attention.head_count_kv")
    return not isinstance(heads, list) or heads[index] > 0
