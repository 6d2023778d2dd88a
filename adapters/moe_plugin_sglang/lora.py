"""Keeps SGLang's LoRA away from the routed experts."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from moe_plugin.serving import lora
from moe_plugin.util.budget import Needs
from moe_plugin_sglang.names import private


def is_enabled() -> bool:
    return bool(private("get_lora")().enable_lora)


def needs(model: Any, item_bytes: int) -> Needs:
    options = private("get_lora")()
    rank = options.max_lora_rank or max(private("LoRAConfig")(each.lora_path).r for each in options.lora_paths)
    return lora.needs(model, private.member(options, "max_device_loras"), rank, item_bytes)


def leave_out_the_experts(model: Any, method: type) -> None:
    """Dense blocks have the experts' names for their projections. For those, SGLang would wrap the experts too."""
    paths = {path for path, layer in model.named_modules() if isinstance(getattr(layer, "quant_method", None), method)}
    stock_filter = getattr(model, "should_apply_lora", lambda path: True)
    model.should_apply_lora = lambda path: path not in paths and stock_filter(path)
    private("LoRAMemoryPool")._get_num_local_experts = lambda *_: 0  # or each slot has room for all of them
    manager = private("LoRAManager")
    manager.load_lora_weights = _refusing_experts(manager.load_lora_weights)
    manager.load_lora_weights_from_tensors = _refusing_experts(manager.load_lora_weights_from_tensors)


def _refusing_experts(stock_load: Callable[..., None]) -> Callable[..., None]:
    adapter = private("LoRAAdapter")
    stock_take = adapter._process_weight

    def load(manager: Any, lora_ref: Any, *args: Any, **kwargs: Any) -> None:
        def take(own: Any, name: str, *args: Any, **kwargs: Any) -> None:
            lora.require_no_experts(lora_ref.lora_name, name)
            stock_take(own, name, *args, **kwargs)

        with patch.object(adapter, "_process_weight", take):
            stock_load(manager, lora_ref, *args, **kwargs)

    return load
