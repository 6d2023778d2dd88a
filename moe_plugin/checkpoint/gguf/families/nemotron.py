"""Nemotron-H. The converter reshapes Mamba's small tensors, and permutes q and k though nothing rotates them."""

from typing import ClassVar

from moe_plugin.checkpoint.gguf.dense.reader import Reader
from moe_plugin.checkpoint.gguf.families.base import (
    Family,
    Names,
    Tensors,
    has_experts,
    linear,
    log_of_decay,
    mlp,
    within,
)

_UNGATED = ("up", "down")


class Nemotron(Family):
    architectures = ("nemotron_h_moe",)
    names: ClassVar = {"nemotron_h": Names("backbone", embedding="embeddings", norm="norm_f")}

    def layer(self, block: Reader, index: int) -> Tensors:
        return self.norms(block, norm="attn_norm") | within("mixer", self._mixer(block))

    def _mixer(self, block: Reader) -> Tensors:
        """Return the tensors of a layer's one module, which is Mamba, attention, an MLP or a MoE block."""
        if block.has("ssm_in.weight"):
            return mamba(block, self.config.get("use_bias", False), self.config.get("use_conv_bias", True))
        if block.has("attn_output.weight"):
            return self.attention(block, is_permuted=True)
        if not has_experts(block):
            return mlp(block, projections=_UNGATED)
        tensors = {
            **linear(block, "gate", "ffn_gate_inp"),
            "gate.e_score_correction_bias": block.take("exp_probs_b.bias"),
            **within("shared_experts", mlp(block, "_shexp", _UNGATED)),
        }
        if self.config.get("moe_latent_size"):
            tensors |= linear(block, "fc1_latent_proj", "ffn_latent_down")
            tensors |= linear(block, "fc2_latent_proj", "ffn_latent_up")
        return tensors


def mamba(block: Reader, has_bias: bool, has_convolution_bias: bool) -> Tensors:
    """Return the tensors of a Mamba-2 mixer."""
    tensors = {
        **linear(block, "in_proj", "ssm_in", has_bias),
        **linear(block, "out_proj", "ssm_out", has_bias),
        "conv1d.weight": block.values("ssm_conv1d.weight")[:, None],
        "A_log": log_of_decay(block.values("ssm_a")),
        "D": block.values("ssm_d").flatten(),
        "dt_bias": block.take("ssm_dt.bias"),
        "norm.weight": block.values("ssm_norm.weight").flatten(),
    }
    if has_convolution_bias:
        tensors["conv1d.bias"] = block.take("ssm_conv1d.bias")
    return tensors
