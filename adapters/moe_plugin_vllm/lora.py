"""Keeps vLLM's LoRA away from the routed experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from moe_plugin.serving import lora
from moe_plugin.util.budget import Needs
from moe_plugin.util.errors import PluginError
from moe_plugin_vllm.names import private

_EXPERTS_ARE_NAMED = "moe-plugin: --lora-target-modules names the routed experts. Take them off that list."


def needs(model: Any, config: Any) -> Needs:
    """Return the most memory that vLLM's slots for adapters will take. `config` is vLLM's for LoRA, if any."""
    return lora.needs(model, config.max_loras, config.max_lora_rank, config.lora_dtype.itemsize) if config else {}


def decline(layer: Any, config: Any) -> None:
    """Mark a MoE layer as taking no adapter. `config` is vLLM's for LoRA, if any."""
    targets = config.target_modules if config and config.target_modules else ()
    if layer.layer_name in targets or layer.layer_name.rpartition(".")[2] in targets:
        raise PluginError(_EXPERTS_ARE_NAMED)
    layer.moe_config.is_lora_enabled = False


def leave_out_the_experts() -> None:
    """Have vLLM's LoRA pass over the MoE layers, and refuse an adapter that changes them.

    Before 0.36, vLLM wraps even a layer that has declined, and runs it with a kernel of its own. The two patches of
    `model_manager` can go with those releases. The other two can go once vLLM refuses an adapter of such a layer.
    """
    layers = private("model_manager")
    runner = private("MoERunner")
    reader = private("lora_model")
    manager = private("WorkerLoRAManager")
    stock_is_supported = layers.is_supported_lora_module
    stock_wrap = layers.from_layer
    stock_parse = reader.parse_fine_tuned_lora_name
    stock_load = manager._load_adapter

    def is_supported(name: str, layer: Any, *args: Any, **kwargs: Any) -> bool:
        return not isinstance(layer, runner) and stock_is_supported(name, layer, *args, **kwargs)

    def wrap(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(layer, runner):
            raise PluginError(_EXPERTS_ARE_NAMED)
        return stock_wrap(layer, *args, **kwargs)

    def load_adapter(self: Any, lora_request: Any) -> Any:
        def parse(name: str, *args: Any, **kwargs: Any) -> Any:
            lora.require_no_experts(lora_request.lora_name, name)
            return stock_parse(name, *args, **kwargs)

        with patch.object(reader, "parse_fine_tuned_lora_name", parse):
            return stock_load(self, lora_request)

    layers.is_supported_lora_module = is_supported
    layers.from_layer = wrap
    manager._load_adapter = load_adapter


@dataclass
class _Refusal:
    """A worker's answer that raises PluginError when its truth is tested."""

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
