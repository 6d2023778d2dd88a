"""Describes SGLang's MoE layers in the plugin's terms, and lists the kinds of checkpoint that it can take over."""

import contextlib
from typing import Any

from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.checkpoint.location import Location
from moe_plugin.checkpoint.rules.quantization import Quantization
from moe_plugin.checkpoint.tensors import CheckpointTensors
from moe_plugin.core.activation import Activation
from moe_plugin.model.config import quantization_config_of
from moe_plugin.model.model import read_config
from moe_plugin.serving.dense import hidden_quantization
from moe_plugin.serving.frontend import refusals

# The configs that load experts as the checkpoint stores them, each with the attribute, if any, that must say so.
CHECKPOINT_CONFIGS = {
    **dict.fromkeys(("AWQConfig", "AWQCPUConfig", "AWQMarlinConfig", "GPTQConfig", "CPUGPTQConfig"), ""),
    **dict.fromkeys(("GPTQMarlinConfig", "CompressedTensorsConfig", "ModelOptMixedPrecisionConfig"), ""),
    **dict.fromkeys(("AutoRoundConfig", "HybridFp8NvFp4Config", "MiniMaxM3Nvfp4Config"), ""),
    "QuarkConfig": "is_prequantized",
    "Fp8Config": "is_checkpoint_fp8_serialized",
    "ModelOptFp4Config": "is_checkpoint_nvfp4_serialized",
    "ModelOptFp8Config": "is_checkpoint_fp8_serialized",
    "Mxfp4Config": "is_checkpoint_mxfp4_serialized",
}


def reads_the_checkpoint(config: Any) -> bool:
    """Return whether this quantization config loads experts as the checkpoint stores them."""
    attribute = CHECKPOINT_CONFIGS.get(type(config).__name__)
    return attribute is not None and getattr(config, attribute, True)


def read_quantization(model_config: Any, is_quantized: bool, location: Location) -> Quantization:
    """Return the checkpoint's rules of quantization.

    SGLang's own methods pad, transpose or lack formats to suit the GPU at hand, so the dialects declare tensors.
    """
    is_quantized |= hidden_quantization.is_hidden(model_config.hf_config)
    values = quantization_config_of(model_config.hf_config) if is_quantized else {}
    if is_quantized and not values:  # the quantizer has a file of its own
        values = read_config(model_config.model_path).get("quantization_config") or {}
    stated = Quantization(values, model_config.dtype, expert_dtype="fp4" if model_config.is_fp4_experts else "fp8")
    return stated.given(CheckpointTensors(location).names()) if values else stated


def _name_in_the_checkpoint(layer: Any, model_class: str, context: dict[str, Any]) -> str:
    """Return the name that the checkpoint has for a MoE layer.

    The config's rules go by that name, and SGLang gives the layers of some drafts another.
    """
    if model_class == "Qwen3NextForCausalLMMTP":
        return "mtp." + layer.layer_name.removeprefix("model.")
    if any(part.isdigit() for part in layer.layer_name.split(".")):
        return layer.layer_name
    number = layer.layer_id
    if context["is_draft"]:  # a draft's layer with no number follows the model's last
        number += context["model_layers"] or 0
    return f"model.layers.{number}.mlp.experts"


def describe_layer(layer: Any, has_bias: bool, model_class: str, **context: Any) -> LayerShard:
    """Return this rank's part of a FusedMoE layer. `context` has the fields that all layers of a model share."""
    config = layer.moe_runner_config
    first = layer.moe_ep_rank * layer.num_local_experts
    name = _name_in_the_checkpoint(layer, model_class, context)
    if config.no_combine or layer.num_fused_shared_experts:
        raise refusals.runs_its_own_way(name)
    activation = activation_of(name, config)
    return LayerShard(
        name=name,
        width=config.hidden_size,
        intermediate=config.intermediate_size_per_partition,
        expert_ids=tuple(range(first, first + layer.num_local_experts)),
        total_experts=layer.num_experts,
        activation=activation,
        has_bias=has_bias,
        top_k=config.top_k or 1,
        interleaved=activation.name == "swiglu_oai" and config.gate_up_interleaved,
        weight_on_input=config.apply_router_weight_on_input,
        tp_rank=layer.moe_tp_rank,
        tp_size=layer.moe_tp_size,
        **context,
    )


def activation_of(layer_name: str, config: Any) -> Activation:
    """Return the activation that a MoeRunnerConfig describes, or raise if there is no kernel for it.

    What the parameters mean depends on the activation's name, and on which of them are set.
    """
    names = ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit")
    given = {name: getattr(config, name) for name in names if getattr(config, name) is not None}
    alpha, beta, clamp, limit = map(given.get, names)
    with contextlib.suppress(TypeError, ValueError):
        match config.activation, config.is_gated, alpha, beta, clamp, limit:
            case "silu" | "gelu" | "gelu_tanh", True, None, None, None, None:
                return Activation(config.activation)
            case "relu2", False, None, None, None, None:
                return Activation("relu2")
            case "silu", True, None, None, None, float() | int():
                return Activation("silu", limit=limit)
            case "silu", True, None, None, float() | int(), None:
                return Activation("swiglu_step", limit=clamp)
            case "silu", True, float() | int(), None | 1, float() | int(), None:
                return Activation("swiglu_oai", alpha=alpha, limit=clamp)
            case "situ", True, float() | int(), None, float() | int(), None:
                return Activation("situ", beta=alpha, linear_beta=clamp)
    kind = config.activation if config.is_gated else f"ungated {config.activation}"
    raise refusals.unsupported_activation(layer_name, kind, given)
