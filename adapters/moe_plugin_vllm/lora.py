"""Keeps vLLM's LoRA away from the routed experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from moe_plugin.serving import lora
from moe_plugin.util.budget import Needs
from moe_plugin.util.errors import PluginError
from moe_plugin_vllm.names import private


def needs(model: Any, config: Any) -> Needs:
    return lora.needs(model, config.max_loras, config.max_lora_rank, config.lora_dtype.itemsize) if config else {}


def leave_out_the_experts() -> None:
    """Have vLLM's LoRA pass over the MoE layers, and refuse an adapter that changes them.

    vLLM would wrap every MoE layer, whatever the adapters change, and run it with a kernel of its own. These four
    patches can go once a MoE method may decline LoRA, and vLLM then refuses the adapters that need it.
    """
    layers, runner = private("model_manager"), private("MoERunner")
    reader, manager = private("lora_model"), private("WorkerLoRAManager")
    stock_is_supported, stock_wrap = layers.is_supported_lora_module, layers.from_layer
    stock_parse, stock_load = reader.parse_fine_tuned_lora_name, manager._load_adapter

    def is_supported(name: str, layer: Any, *args: Any, **kwargs: Any) -> bool:
        return not isinstance(layer, runner) and stock_is_supported(name, layer, *args, **kwargs)

    def wrap(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(layer, runner):
            raise PluginError("moe-plugin: --lora-target-modules names the routed experts. Take them off that list.")
        return stock_wrap(layer, *args, **kwargs)

    def load_adapter(own: Any, lora_request: Any) -> Any:
        def parse(name: str, *args: Any, **kwargs: Any) -> Any:
            lora.require_no_experts(lora_request.lora_name, name)
            return stock_parse(name, *args, **kwargs)

        with patch.object(reader, "parse_fine_tuned_lora_name", parse):
            return stock_load(own, lora_request)

    layers.is_supported_lora_module, layers.from_layer, manager._load_adapter = is_supported, wrap, load_adapter


@dataclass
class _Refusal:
    message: str

    def __bool__(self) -> bool:
        raise PluginError(self.message)


def answering_refusals(add_lora: Callable[[Any], bool], lora_request: Any) -> object:
    """Add an adapter, and return a refusal of it as a value.

    If several workers raise, vLLM reads one error, and takes the others for the answers to its next calls. The value
    raises when vLLM, having read them all, asks whether all are true.
    """
    try:
        return add_lora(lora_request)
    except PluginError as error:
        return _Refusal(str(error))
