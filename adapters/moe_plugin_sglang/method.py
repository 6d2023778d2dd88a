"""The MoE method that the plugin gives SGLang's layers."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from moe_plugin.core import routes
from moe_plugin.serving.frontend import refusals
from moe_plugin.serving.loading import parameters
from moe_plugin.serving.loading.loader import Loader
from moe_plugin.util.errors import PluginError
from moe_plugin_sglang.layers import activation_of, describe_layer, reads_the_checkpoint
from moe_plugin_sglang.names import private

# On CUDA, models leave routed_scaling_factor to the experts' method. Elsewhere each MoE block has its own habit.
_LEAVES_SCALING_OFF_CUDA = {
    "DeepseekV2MoE": False,
    "Glm4MoeLiteSparseMoeBlock": False,
    "Glm4MoeSparseMoeBlock": False,
    "KimiK3MoE": True,
    "KimiMoE": True,
    "NemotronHMoE": True,
}


def _local_routes(layer: Any, topk: Any) -> tuple[torch.Tensor, torch.Tensor, routes.RouteFilter]:
    """Return this rank's ids, which are out of range for other ranks' experts, the weights, and the padding."""
    checker = private("TopKOutputChecker")
    first = layer.moe_ep_rank * layer.num_local_experts
    if checker.format_is_standard(topk):
        ids = topk.topk_ids  # the dispatcher maps only this form's ids
        weights = topk.topk_weights
    elif checker.format_is_bypassed(topk):
        routed = topk.to_standard()
        ids = routed.topk_ids - first
        weights = routed.topk_weights
    else:
        global_ids, weights = routes.split_packed(topk.packed_topk_ids)
        ids = global_ids - first
    context = private("forward_context")
    count_rows = context.get_forward_context().moe_num_token_non_padded if context.has_forward_context() else None
    real_rows = count_rows() if count_rows else None
    return ids, weights, routes.RouteFilter(real_rows=real_rows)


@functools.cache
def method_class() -> Any:
    """Return the class of the plugin's method. It is made on first use, since its base is SGLang's."""
    combine_input = private("StandardCombineInput")

    class PluginMethod(private("FusedMoEMethodBase")):  # type: ignore[misc]
        """A MoE method that hands a layer's weights and routes to the plugin.

        With no runner and no scheme, SGLang's layer only slices what it loads, and routes in the standard form.
        """

        def __init__(self, loader: Loader, describe_model: Callable[[bool], dict[str, Any]]) -> None:
            self._loader = loader
            self._describe_model = describe_model
            self._factor = 1.0  # by which `apply` scales the output

        def create_weights(self, layer: Any, weight_loader: Any, with_bias: bool, **_: Any) -> None:
            config = layer.quant_config
            if config is not None and not reads_the_checkpoint(config):
                raise refusals.unsupported_format(layer.layer_name, type(config).__name__)
            shard = describe_layer(layer, with_bias, **self._describe_model(config is not None))
            self.served, declared = parameters.declare(self._loader, shard, weight_loader)
            layer.use_padded_loading = False  # which would fill a short tensor with zeros
            layer._derived_weight_cache_error = refusals.RELOADING
            self._names = [name.replace("_bias", "_weight_bias") if with_bias else name for name in declared]
            for name, parameter in zip(self._names, declared.values(), strict=True):
                layer.register_parameter(name, parameter)

        def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
            pass

        def attach_to_block(self, layer: Any, block: torch.nn.Module) -> None:
            """Find the router in the model's MoE block, once that is built, and decide who scales the output."""
            self.served.find_router(block)
            if activation_of(layer.layer_name, layer.moe_runner_config) != self.served.shard.activation:
                raise refusals.runs_its_own_way(layer.layer_name)  # a model changed it after the kernels were chosen
            factor = layer.moe_runner_config.routed_scaling_factor
            if factor in (None, 1) or layer.should_fuse_routed_scaling_factor_in_topk:
                return
            is_left_to_us = private("utils").is_cuda() or _LEAVES_SCALING_OFF_CUDA.get(type(block).__name__)
            if is_left_to_us is None:
                raise PluginError(
                    f"moe-plugin: it is not known whether {type(block).__name__} applies routed_scaling_factor itself "
                    "on this device. Serve this model on a CUDA GPU, or without --moe-placement."
                )
            self._factor = factor if is_left_to_us else 1.0

        def process_weights_after_loading(self, layer: Any) -> None:
            self._loader.complete()
            self._experts = self.served.experts
            while self._names:
                delattr(layer, self._names.pop())

        def apply(self, layer: Any, dispatch_output: Any) -> Any:
            output = self._experts(dispatch_output.hidden_states, *_local_routes(layer, dispatch_output.topk_output))
            return combine_input(hidden_states=output if self._factor == 1 else output.mul_(self._factor))

    return PluginMethod
