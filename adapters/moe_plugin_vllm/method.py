"""The MoE method that the plugin gives vLLM's layers."""

import functools
from typing import Any

import torch

from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.core import routes
from moe_plugin.serving import parameters
from moe_plugin.serving.loader import Loader
from moe_plugin_vllm.names import private

_READ_BY_LOADERS = ("weight_dtype", "weight_scale_refine", "uses_weight_scale_2_pattern")


@functools.cache
def method_class() -> Any:
    padding_mask = private("get_moe_padding_mask")

    class PluginMethod(private("FusedMoEMethodBase")):  # type: ignore[misc]
        """The checkpoint's own method declares the tensors, if there is one. It never sees their contents."""

        requires_device_loading = False
        is_monolithic = False

        def __init__(self, moe: Any, stock: Any, shard: LayerShard, loader: Loader) -> None:
            super().__init__(moe)
            self._stock, self._shard, self._loader = stock, shard, loader
            for name in _READ_BY_LOADERS:
                if hasattr(stock, name):
                    setattr(self, name, getattr(stock, name))

        def maybe_roundup_sizes(self, hidden_size: int, intermediate_size: int, *_: Any) -> tuple[int, int]:
            return hidden_size, intermediate_size

        def get_fused_moe_quant_config(self, layer: Any) -> None:
            return None

        def create_weights(self, layer: Any, **arguments: Any) -> None:
            if self._stock is None:
                self.served, declared = parameters.declare(self._loader, self._shard, layer.weight_loader)
            else:
                declared = self._declare_as_the_stock_method(layer, arguments)
            self._names = list(declared)
            for name, parameter in declared.items():
                layer.register_parameter(name, parameter)

        def _declare_as_the_stock_method(self, layer: Any, arguments: dict[str, Any]) -> parameters.Parameters:
            others = dict(layer.named_parameters(recurse=False))  # such as the router's bias
            with torch.device("meta"), private("skip_checkpoint_backend_selection")():
                self._stock.create_weights(layer=layer, **arguments)
            stock = {name: value for name, value in layer.named_parameters(recurse=False) if name not in others}
            shapes = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in stock.items()}
            self.served, declared = self._loader.declare(self._shard, shapes), {}
            for name, original in stock.items():
                delattr(layer, name)
                if name in self.served.parameters:
                    declared[name] = torch.nn.Parameter(self.served.parameters[name], requires_grad=False)
                    vars(declared[name]).update(vars(original), weight_loader=original.weight_loader)
            # On a CPU, DeepSeek-V4 gives the scales of its inputs another name than its method declares.
            return parameters.for_unread_tensors() | declared if "w2_input_scale" in declared else declared

        def process_weights_after_loading(self, layer: Any) -> None:
            self._loader.complete()
            self._experts = self.served.experts
            while self._names:
                delattr(layer, self._names.pop())

        def apply(
            self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **_: Any
        ) -> torch.Tensor:
            if layer.expert_map is not None:
                topk_ids = routes.localize(topk_ids, layer.expert_map)
            if (is_padding := padding_mask(x.shape[0])) is not None:  # not every router masks
                topk_ids = topk_ids.masked_fill(is_padding[:, None], -1)
            return self._experts(x, topk_ids, topk_weights)

    return PluginMethod
