"""The MoE method that the plugin gives vLLM's layers. vLLM's own methods are never built."""

import functools
from typing import Any

import torch

from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.checkpoint.rules.quantization import UnsupportedError
from moe_plugin.core.routes import RouteFilter
from moe_plugin.serving.loading import parameters
from moe_plugin.serving.loading.loader import Loader
from moe_plugin_vllm.names import private


def _checkpoints_format(shard: LayerShard) -> str | None:
    """Return the format of the checkpoint's experts, or None if no dialect knows it."""
    try:
        return shard.quantization.of_experts(shard.name, shard.total_experts, shard.projections)["up"].format
    except UnsupportedError:
        return None


@functools.cache
def method_class() -> Any:
    """Return the class of the plugin's method. It is made on first use, since its base is vLLM's."""
    padding_mask = private("get_moe_padding_mask")

    class PluginMethod(private("FusedMoEMethodBase")):  # type: ignore[misc]
        """A MoE method that hands a layer's weights and routes to the plugin.

        The checkpoint's dialects declare the tensors, and vLLM's layer only slices what it loads.
        """

        requires_device_loading = False
        is_monolithic = False

        def __init__(self, moe: Any, shard: LayerShard, loader: Loader) -> None:
            super().__init__(moe)
            self._shard = shard
            self._loader = loader
            self._names: list[str] = []
            self.weight_dtype = _checkpoints_format(shard)  # by which gpt-oss's loader knows packed weights
            self.has_unknown_format = self.weight_dtype is None

        def maybe_roundup_sizes(self, hidden_size: int, intermediate_size: int, *_: Any) -> tuple[int, int]:
            return hidden_size, intermediate_size

        def get_fused_moe_quant_config(self, layer: Any) -> None:
            return None

        def create_weights(self, layer: Any, **_: Any) -> None:
            if self.has_unknown_format and self._loader.reads_gguf(self._shard):
                self.served = self._loader.declare(self._shard, {})
                return
            self.served, declared = parameters.declare(self._loader, self._shard, layer.weight_loader)
            self._names = list(declared)
            for name, parameter in declared.items():
                layer.register_parameter(name, parameter)

        def process_weights_after_loading(self, layer: Any) -> None:
            self._loader.complete()
            self._experts = self.served.experts
            while self._names:
                delattr(layer, self._names.pop())

        def apply(
            self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **_: Any
        ) -> torch.Tensor:
            # Not every router masks its padding.
            route_filter = RouteFilter(is_padding=padding_mask(x.shape[0]), expert_map=layer.expert_map)
            return self._experts(x, topk_ids, topk_weights, route_filter)

    return PluginMethod
