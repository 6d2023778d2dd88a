"""Describes vLLM's MoE layers and their quantization in the plugin's terms."""

import contextlib
from typing import Any

from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.checkpoint.location import Location
from moe_plugin.checkpoint.rules.quantization import Quantization
from moe_plugin.checkpoint.tensors import CheckpointTensors
from moe_plugin.core.activation import Activation
from moe_plugin.model.config import quantization_config_of
from moe_plugin.serving.dense import hidden_quantization
from moe_plugin.serving.frontend import refusals
from moe_plugin.util.errors import PluginError
from moe_plugin_vllm.names import private


def read_quantization(model_config: Any, quant_config: Any, location: Location) -> Quantization:
    """Return the checkpoint's rules for the layers that vLLM gives this config. Without one, they are in 16 bits."""
    text_config = model_config.hf_text_config
    is_quantized = quant_config is not None or hidden_quantization.is_hidden(model_config.hf_config)
    values = quantization_config_of(model_config.hf_config) if is_quantized else {}
    stated = Quantization(values, model_config.dtype, text_config.model_type, getattr(text_config, "expert_dtype", ""))
    return stated.given(CheckpointTensors(location).names()) if values else stated


def quantizes_while_loading(layer: Any, quant_config: Any, model_config: Any) -> bool:
    """Return whether vLLM has been asked to convert this layer's experts to another format than the checkpoint's."""
    if quant_config is None:
        return False
    is_online = isinstance(quant_config, private("OnlineQuantizationConfig"))
    if not (is_online or quantization_config_of(model_config.hf_config)):
        return True
    online = quant_config if is_online else quant_config.online_quantization_config
    return online is not None and online.resolve_quant_method_cls(type(layer), layer.layer_name) is not None


def describe_layer(
    layer: Any, model_config: Any, quantization: Quantization, is_draft: bool, is_dummy: bool
) -> LayerShard:
    """Return this rank's part of a RoutedExperts layer, or raise if the plugin cannot serve it."""
    moe = layer.moe_config
    name = layer.layer_name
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
    expert_map = layer.expert_map_manager.expert_map
    # Each expert's place on this rank, which is negative for another rank's.
    places = range(moe.num_experts) if expert_map is None else expert_map.tolist()
    local_experts = sorted((place, expert) for expert, place in enumerate(places) if place >= 0)
    return LayerShard(
        name=name,
        width=moe.hidden_dim,
        intermediate=moe.intermediate_size_per_partition,
        expert_ids=tuple(expert for _, expert in local_experts),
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
        quantization=quantization,
        model_layers=getattr(model_config.hf_text_config, "num_hidden_layers", None),
    )


def _require_plain_silu(layer_name: str, config: Any) -> None:
    """Raise if the model's config names another activation than plain silu.

    For a family that it has no model of, vLLM wraps that of transformers, and takes every activation for silu.
    """
    keys = ("hidden_act", "hidden_activation", "swiglu_limit", "swiglu_limits")
    values = {key: getattr(config, key, None) for key in keys}
    said = {key: value for key, value in values.items() if value and value not in ("silu", "swish")}
    if said:
        raise PluginError(
            f"moe-plugin: vLLM would run {layer_name} with plain silu, through transformers, but the config has "
            f"{said}. Use a checkpoint whose `architectures` vLLM has a model of."
        )


def _activation(layer_name: str, moe: Any) -> Activation:
    """Return the activation that a FusedMoEConfig describes, or raise if there is no kernel for it."""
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
        not_implied = {key: value for key, value in given.items() if implied.get(key) != value}
        return Activation(name, **parameters | not_implied)
    raise refusals.unsupported_activation(layer_name, kind, given)
