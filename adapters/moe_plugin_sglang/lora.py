"""Keeps SGLang's LoRA away from the routed experts."""

from collections.abc import Callable
from typing import Any

from moe_plugin.serving import lora
from moe_plugin.util.budget import Needs
from moe_plugin_sglang import hooks
from moe_plugin_sglang.names import private


def is_enabled() -> bool:
    return bool(private("get_lora")().enable_lora)


def needs(model: Any, item_bytes: int) -> Needs:
    """Return the most memory that SGLang's slots for adapters will take."""
    options = private("get_lora")()
    rank = options.max_lora_rank or max(private("LoRAConfig")(adapter.lora_path).r for adapter in options.lora_paths)
    return lora.needs(model, private.member(options, "max_device_loras"), rank, item_bytes)


def leave_out_the_experts(model: Any, method: type) -> None:
    """Have SGLang's LoRA pass over the MoE layers, and refuse an adapter that changes them.

    Dense blocks have the experts' names for their projections, and for those SGLang would wrap the experts too. All
    this can go once a MoE method may decline LoRA, and SGLang then refuses the adapters that need it.
    """
    paths = {path for path, layer in model.named_modules() if isinstance(getattr(layer, "quant_method", None), method)}
    stock_filter = getattr(model, "should_apply_lora", lambda path: True)
    model.should_apply_lora = lambda path: path not in paths and stock_filter(path)
    hooks.add("LoRAMemoryPool._get_num_local_experts", _no_experts)
    hooks.add("LoRAManager.load_lora_weights", _refusing_experts)
    hooks.add("LoRAManager.load_lora_weights_from_tensors", _refusing_experts)


def _no_experts(*args: Any) -> int:
    """Report no local experts, since each adapter's slot would otherwise have room for all of them."""
    return 0


def _refusing_experts(load: Callable[..., None], manager: Any, lora_ref: Any, *args: Any, **kwargs: Any) -> None:
    """Load an adapter, and raise if one of its tensors is for a routed expert."""

    def take(stock: Callable[..., None], adapter: Any, name: str, *args: Any, **kwargs: Any) -> None:
        lora.require_no_experts(lora_ref.lora_name, name)
        stock(adapter, name, *args, **kwargs)

    with hooks.adding("LoRAAdapter._process_weight", take):
        load(manager, lora_ref, *args, **kwargs)
