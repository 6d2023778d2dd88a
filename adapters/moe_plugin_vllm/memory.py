"""What vLLM itself can tell of its memory, and what it must be told.

The plugin has sums of its own for all of this, so a release that lacks one of these names is still served.
"""

import copy
from typing import Any

from moe_plugin.util.log import log
from moe_plugin_vllm.names import optional, private

# The bits of a weight with its scales, by the start of the name of the method that quantizes it while loading.
_ONLINE_BITS = {"Nvfp4": 4.5, "Mxfp4": 4.25, "Int4": 4.75, "Mxfp8": 8.25, "Int8": 8.5}


def least_cache_bytes(stock_config: Any, worker: Any) -> int | None:
    """Return the smallest KV cache with which vLLM starts the layers that it has built, or None if it cannot tell.

    These are the steps that vLLM takes after loading. They change its config, so they get a copy.
    """
    if stock_config.parallel_config.pipeline_parallel_size > 1:  # it groups the layers of all stages together
        return None
    config = copy.copy(stock_config)
    config.cache_config = copy.copy(config.cache_config)
    try:
        private("current_platform").update_block_size_for_backend(config)
        layers = optional("get_kv_cache_layer_configs")(config)
        optional("resolve_kv_cache_layout")(config, [worker.get_supported_kv_cache_layouts()], layers.values())
        groups = optional("get_global_kv_cache_groups")(config, [layers])
        pool = (optional("get_kv_cache_config_builder")(config), config, groups)
        held_back = optional("_pool_bytes_per_block_from_builder")(*pool)
        return optional("_max_memory_usage_bytes_from_groups")(*pool) + held_back
    except Exception as error:  # of any kind, since vLLM does not mean these to run so early
        log.debug("vLLM cannot tell the size of its KV cache yet: %r", error)
        return None


def unloaded_bytes(model: Any) -> int:
    """Return what the weights that vLLM quantizes while loading will take. They have no memory yet."""
    size = 0
    for module in model.modules():
        method = type(getattr(module, "quant_method", None)).__name__
        bits = next((bits for start, bits in _ONLINE_BITS.items() if method.startswith(start)), 8)
        weights = sum(parameter.numel() for parameter in module.parameters(recurse=False) if parameter.is_meta)
        size += int(weights * bits / 8)
    return size


def keep_free(runner: Any, size: int) -> None:
    """Have vLLM leave at least so many bytes for activations when it gives the KV cache all that is left.

    It measures them on a prompt's first chunk. Latent attention takes more in later ones, and would run out.
    """
    cache = getattr(runner, "extensible_kv_cache", None)
    if cache is not None:
        cache.torch_reserve_growth_bytes = max(getattr(cache, "torch_reserve_growth_bytes", 0), size)
