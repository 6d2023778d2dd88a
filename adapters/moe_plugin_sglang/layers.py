"""SGLang's MoE layers in the plugin's terms: their sizes, activation and checkpoint tensors."""

import contextlib
from typing import Any

import torch

from moe_plugin.activation import Activation
from moe_plugin.serving import declarations, refusals
from moe_plugin.serving.declarations import Layout
from moe_plugin.serving.spec import LayerSpec
from moe_plugin_sglang.names import private


def layout_of(layer: Any, dtype: torch.dtype) -> Layout | None:
    """SGLang's own methods pad, transpose or lack formats to suit the GPU at hand, so only its configs are asked."""
    config, prefix, plain = layer.quant_config, layer.layer_name, declarations.plain(dtype)
    if config is None:
        return plain
    match type(config).__name__:
        case "Fp8Config" if config.is_checkpoint_fp8_serialized and not config.use_mxfp8:
            if private("is_layer_skipped")(prefix, config.ignored_layers, config.packed_modules_mapping):
                return plain
            return declarations.fp4_under_fp8() if config.is_fp4_experts else declarations.fp8(config.weight_block_size)
        case "Mxfp4Config" if config.is_checkpoint_mxfp4_serialized:
            return declarations.mxfp4()
        case "CompressedTensorsConfig":
            if (scheme := config._get_moe_scheme_dict(layer, prefix)) is None:
                return plain
            format = scheme.get("format") or config.quant_format
            return declarations.compressed_tensors(scheme["weights"].model_dump(), format)
        case "ModelOptFp8Config" if config.is_checkpoint_fp8_serialized:
            return plain if config.is_layer_excluded(prefix) else declarations.fp8()
        case "ModelOptFp4Config" if config.is_checkpoint_nvfp4_serialized and not config.is_awq:
            return plain if config.is_layer_excluded(prefix) else declarations.nvfp4()
        case "ModelOptMixedPrecisionConfig":
            known = {None: plain, "FP8": declarations.fp8(), "NVFP4": declarations.nvfp4()}
            algorithm = None if config.is_layer_excluded(prefix) else config._resolve_quant_algo(prefix)
            return known.get(algorithm and algorithm.removeprefix("W4A16_"))
        case "AWQConfig" | "AWQCPUConfig" | "AWQMarlinConfig":
            skipped = config.modules_to_not_convert
            if private("is_layer_skipped_awq")(prefix, modules_to_not_convert=skipped, quant_config=config):
                return plain
            return declarations.awq(config.weight_bits, config.group_size)
        case "GPTQConfig" | "CPUGPTQConfig" | "GPTQMarlinConfig":
            return declarations.gptq(config.weight_bits, config.group_size)
    return None


def describe_layer(layer: Any, has_bias: bool, context: dict[str, Any]) -> LayerSpec:
    config, first = layer.moe_runner_config, layer.moe_ep_rank * layer.num_local_experts
    is_numbered = any(part.isdigit() for part in layer.layer_name.split("."))
    name = layer.layer_name if is_numbered else f"layers.{layer.layer_id}.experts"
    if config.no_combine or layer.num_fused_shared_experts:
        raise refusals.runs_its_own_way(name)
    activation = _activation(name, config)
    return LayerSpec(
        name=name,
        width=config.hidden_size,
        intermediate=config.intermediate_size_per_partition,
        expert_ids=tuple(range(first, first + layer.num_local_experts)),
        total_experts=layer.num_experts,
        activation=activation,
        has_bias=has_bias,
        interleaved=activation.name == "swiglu_oai" and config.gate_up_interleaved,
        weight_on_input=config.apply_router_weight_on_input,
        tp_rank=layer.moe_tp_rank,
        tp_size=layer.moe_tp_size,
        **context,
    )


def _activation(layer_name: str, config: Any) -> Activation:
    """What the parameters mean depends on the activation's name, and on which of them are set."""
    names = ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit")
    given = {name: value for name in names if (value := getattr(config, name)) is not None}
    alpha, beta, clamp, limit = map(given.get, names)
    with contextlib.suppress(TypeError, ValueError):
        match config.activation, config.is_gated, alpha, beta, clamp, limit:
            case "silu" | "gelu" | "gelu_tanh", True, None, None, None, None:
                return Activation(config.activation)
            case "relu2", False, None, None, None, None:
                return Activation("relu2")
            case "silu", True, None, None, None, float() | int():
                return Activation("silu", limit=limit)
            case "silu", True, float() | int(), None | 1, float() | int(), None:
                return Activation("swiglu_oai", alpha=alpha, limit=clamp)
            case "situ", True, float() | int(), None, float() | int(), None:
                return Activation("situ", beta=alpha, linear_beta=clamp)
    raise refusals.unsupported_activation(
        layer_name, f"{'' if config.is_gated else 'ungated '}{config.activation}", given
    )
