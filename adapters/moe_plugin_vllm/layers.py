"""vLLM's MoE layers in the plugin's terms, and the checkpoint methods that it can take over."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from moe_plugin.checkpoint.config import quantization_config_of
from moe_plugin.checkpoint.dialects.gptq import Gptq
from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.checkpoint.quantization import Quantization, UnsupportedError
from moe_plugin.core.activation import Activation
from moe_plugin.serving import dense_weights, refusals
from moe_plugin.util.errors import PluginError
from moe_plugin_vllm.names import private

# The methods that declare tensors just as the checkpoint stores them. Others reorder or requantize while loading.
CHECKPOINT_METHODS = {
    "AutoAWQMoEMethod",
    "AutoGPTQMoEMethod",
    "CompressedTensorsW4A4Mxfp4MoEMethod",
    "CompressedTensorsW4A4Nvfp4MoEMethod",
    "CompressedTensorsW8A8Fp8MoEMethod",
    "CompressedTensorsW8A8Int8MoEMethod",
    "CompressedTensorsWNA16MoEMethod",
    "Fp8MoEMethod",
    "GptOssMxfp4MoEMethod",
    "MarlinMxfp4MoEMethod",
    "ModelOptFp8MoEMethod",
    "ModelOptNvFp4FusedMoE",
    "Mxfp4MoEMethod",
    "UnquantizedFusedMoEMethod",
}
# These load a checkpoint that a dialect knows, but in ways of their own. So the dialect declares the tensors alone.
REPLACED_METHODS = {
    "CompressedTensorsW4A8Mxfp4MoEMethod",
    "CompressedTensorsW8A8Mxfp8MoEMethod",
    "ModelOptMxFp8FusedMoE",
}
# The methods that these choose depend on the device, and some cannot even be built without the right one.
_REPLACED_CONFIGS = ("INCConfig", "QuarkConfig")


def is_left_to_the_dialects(layer: Any, quant_config: Any, model_config: Any, quantization: Quantization) -> bool:
    """Whether vLLM is not even asked for its method. None takes unlike projections, or GPTQ's zero points."""
    if type(quant_config).__name__ in _REPLACED_CONFIGS or dense_weights.is_hidden(model_config.hf_config):
        return True
    projections = ("gate", "up", "down")[not layer.moe_config.is_act_and_mul :]
    with contextlib.suppress(UnsupportedError):
        dialects = quantization.of_experts(layer.layer_name, layer.moe_config.num_experts, projections)
        is_asymmetric_gptq = isinstance(up := dialects["up"], Gptq) and up.has_zero_points
        return quant_config is not None and (is_asymmetric_gptq or len(set(dialects.values())) > 1)
    return False


@contextlib.contextmanager
def as_if_marlin_ran_everything() -> Iterator[None]:
    """With any other back end, the integer methods refuse some checkpoints or rearrange them while loading."""
    compressed = private("compressed_tensors_moe_wna16")
    with (
        patch.object(private("auto_awq"), "check_moe_marlin_supports_layer", return_value=True),
        patch.object(private("auto_gptq"), "check_moe_marlin_supports_layer", return_value=True),
        patch.object(compressed, "check_moe_marlin_supports_config", return_value=True),
        patch.object(compressed, "select_wna16_moe_backend", return_value=(compressed.WNA16MoEBackend.MARLIN, None)),
    ):
        yield


def read_quantization(model_config: Any) -> Quantization:
    text_config, values = model_config.hf_text_config, quantization_config_of(model_config.hf_config)
    return Quantization(values, model_config.dtype, text_config.model_type, getattr(text_config, "expert_dtype", ""))


def _own_reading(stock: Any, dtype: Any) -> Quantization | None:
    """Some of vLLM's models choose a method by rules of their own. For these methods, that tells the whole dialect."""
    block = getattr(stock, "moe_block_shape", None) or getattr(stock, "weight_block_size", None)
    configs: dict[str, dict[str, Any]] = {
        "UnquantizedFusedMoEMethod": {},
        "Fp8MoEMethod": {"quant_method": "fp8", "weight_block_size": block},
        "ModelOptFp8MoEMethod": {"quant_algo": "FP8"},
        "ModelOptNvFp4FusedMoE": {"quant_algo": "NVFP4"},
        **{f"{kind}Mxfp4MoEMethod": {"quant_method": "mxfp4"} for kind in ("", "GptOss", "Marlin")},
    }
    return Quantization(configs[name], dtype) if (name := type(stock).__name__) in configs else None


def describe_layer(
    layer: Any, stock: Any, model_config: Any, quantization: Quantization, is_draft: bool, is_dummy: bool
) -> LayerShard:
    moe, name = layer.moe_config, layer.layer_name
    if moe.moe_parallel_config.use_all2all_kernels:
        raise PluginError(
            f"moe-plugin: the all-to-all back end {moe.moe_parallel_config.all2all_backend} is not supported. "
            "Drop --data-parallel-size or --enable-expert-parallel."
        )
    if moe.intermediate_size_per_partition_unpadded < moe.intermediate_size_per_partition:
        raise PluginError(
            f"moe-plugin: over {moe.tp_size} ranks, vLLM pads each share of {name} to "
            f"{moe.intermediate_size_per_partition} rows. Use a smaller tensor parallel size, or expert parallelism."
        )
    if type(layer).__name__ == "TransformersRoutedExperts" and moe.activation.value == "silu":
        _require_plain_silu(name, model_config.hf_text_config)
    # vLLM splits fp8 blocks that its sizes cut. Ours take a ragged last block, so only a rank's share needs that.
    if (splits_blocks := getattr(stock, "weight_scale_refine", None)) and moe.tp_size == 1:
        stock.moe_block_shape, stock.weight_scale_refine = stock.weight_block_size, (1, 1)
    own = _own_reading(stock, model_config.dtype)
    expert_map = layer.expert_map_manager.expert_map
    places = range(moe.num_experts) if expert_map is None else expert_map.tolist()
    return LayerShard(
        name=name,
        width=moe.hidden_dim,
        intermediate=moe.intermediate_size_per_partition,
        expert_ids=tuple(expert for place, expert in sorted((p, e) for e, p in enumerate(places)) if place >= 0),
        total_experts=moe.num_experts,
        activation=_activation(name, moe),
        has_bias=moe.has_bias,
        top_k=moe.experts_per_token,
        hashed_layers=getattr(model_config.hf_text_config, "num_hash_layers", None) or 0,
        interleaved=moe.activation.value == "swigluoai",
        weight_on_input=layer.apply_router_weight_on_input,
        tp_rank=moe.tp_rank,
        tp_size=moe.tp_size,
        is_draft=is_draft,
        is_dummy=is_dummy,
        quantization=own if own and splits_blocks else quantization,
        engines_dialect=own.of("experts") if own else None,
        model_layers=getattr(model_config.hf_text_config, "num_hidden_layers", None),
    )


def _require_plain_silu(layer_name: str, config: Any) -> None:
    """For a family that it has no model of, vLLM wraps that of transformers, and takes every activation for silu."""
    keys = ("hidden_act", "hidden_activation", "swiglu_limit", "swiglu_limits")
    if said := {key: value for key in keys if (value := getattr(config, key, None)) and value not in ("silu", "swish")}:
        raise PluginError(
            f"moe-plugin: vLLM would run {layer_name} with plain silu, through transformers, but the config has "
            f"{said}. Use a checkpoint whose `architectures` vLLM has a model of."
        )


def _activation(layer_name: str, moe: Any) -> Activation:
    kind = moe.activation.value
    values = {"limit": moe.swiglu_limit, "alpha": moe.swiglu_alpha, "beta": moe.swiglu_beta}
    given = {key: value for key, value in values.items() if value is not None}
    # Each of vLLM's activations: ours, the values that ours implies, and the parameters that it takes.
    known: dict[str, tuple[str, dict[str, float], dict[str, Any]]] = {
        "silu": ("silu", {"alpha": 1, "beta": 0}, {}),
        "gelu": ("gelu", {}, {}),
        "gelu_tanh": ("gelu_tanh", {}, {}),
        "swiglustep": ("swiglu_step", {}, {}),
        "relu2_no_mul": ("relu2", {}, {}),
        "swigluoai": ("swiglu_oai", {"beta": 1}, {}),
        "situ": ("situ", {}, {"beta": moe.activation_situ_beta, "linear_beta": moe.activation_situ_linear_beta}),
    }
    if given.get("beta") == 1 and "limit" in given:
        known["swigluoai_uninterleave"] = ("swiglu_oai", {"beta": 1}, {"alpha": 1})
    with contextlib.suppress(KeyError, TypeError, ValueError):
        name, implied, parameters = known[kind]
        return Activation(
            name, **parameters | {key: value for key, value in given.items() if implied.get(key) != value}
        )
    raise refusals.unsupported_activation(layer_name, kind, given)
