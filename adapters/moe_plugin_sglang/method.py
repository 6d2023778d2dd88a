"""The MoE method that the plugin gives SGLang's layers."""

import dataclasses
import functools
from typing import Any

import torch

from moe_plugin import routes
from moe_plugin.errors import PluginError
from moe_plugin.serving import declarations, refusals
from moe_plugin.serving.declarations import ALL
from moe_plugin.serving.takeover import Takeover
from moe_plugin_sglang.layers import describe_layer, layout_of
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
# Checkpoints hold these for other kernels, and models expect somewhere to put them.
_UNREAD = ("input_scale", "input_global_scale", "weight_shape", "weight_g_idx", "g_idx")


def _local_routes(layer: Any, topk: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's ids, out of range for other ranks' experts and in padded rows, and the weights."""
    checker = private("TopKOutputChecker")
    first = layer.moe_ep_rank * layer.num_local_experts
    if checker.format_is_standard(topk):
        ids, weights = topk.topk_ids, topk.topk_weights  # the dispatcher maps only this form's ids
    elif checker.format_is_bypassed(topk):
        routed = topk.to_standard()
        ids, weights = routed.topk_ids - first, routed.topk_weights
    else:
        global_ids, weights = routes.split_packed(topk.packed_topk_ids)
        ids = global_ids - first
    context = private("forward_context")
    count = context.get_forward_context().moe_num_token_non_padded if context.has_forward_context() else None
    return routes.mask_padding(ids, count and count()), weights


@functools.cache
def method_class() -> Any:
    combine_input = private("StandardCombineInput")

    class PluginMethod(private("FusedMoEMethodBase")):  # type: ignore[misc]
        """With no runner and no scheme, SGLang's layer only slices what it loads, and routes in the standard form."""

        def __init__(self, takeover: Takeover, context: dict[str, Any]) -> None:
            self._takeover, self._context, self._factor = takeover, context, 1.0

        def create_weights(
            self, layer: Any, params_dtype: torch.dtype, weight_loader: Any, with_bias: bool, **_: Any
        ) -> None:
            spec = describe_layer(layer, with_bias, self._context)
            if (layout := layout_of(layer, params_dtype)) is None:
                raise refusals.unsupported_format(spec.name, type(layer.quant_config).__name__)
            if self._takeover.reads_gguf(spec):
                weight_loader = _discard
            else:
                refusals.require_whole_blocks(spec, layout.unit)
            self.served = self._takeover.add(
                dataclasses.replace(spec, fp8_block=layout.fp8_block), layout.declare(spec)
            )
            layer.use_padded_loading = False  # which would fill a short tensor with zeros
            layer._derived_weight_cache_error = refusals.RELOADING
            self._names: list[str] = []
            for name, tensor in self.served.parameters.items():
                stored = layout.tensors.get(name.split("_", 1)[1], declarations.Stored(tensor.dtype))
                division = "tensor" if stored.rows == ALL else "channel" if stored.columns == ALL else "group"
                attributes = {
                    "weight_loader": weight_loader,
                    "quant_method": division,
                    "is_transposed": layout.rows_last,
                }
                self._register(layer, name.replace("_bias", "_weight_bias"), tensor, attributes)
                if name.endswith("_packed") and layout == declarations.mxfp4("weight_packed"):  # some models rename it
                    self._register(layer, name.removesuffix("_packed"), tensor, attributes)
            for name in (f"{stem}_{suffix}" for stem in ("w13", "w2") for suffix in _UNREAD if layer.quant_config):
                self._register(layer, name, torch.empty(0), {"weight_loader": _discard})

        def _register(self, layer: Any, name: str, tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
            parameter = torch.nn.Parameter(tensor, requires_grad=False)
            vars(parameter).update(attributes)
            layer.register_parameter(name, parameter)
            self._names.append(name)

        def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
            pass

        def meet(self, layer: Any, block: torch.nn.Module) -> None:
            """Called with the model's MoE block, once that is built."""
            self.served.find_router(block)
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
            self._takeover.complete()
            self._experts = self.served.experts
            while self._names:
                delattr(layer, self._names.pop())

        def apply(self, layer: Any, dispatch_output: Any) -> Any:
            output = self._experts(dispatch_output.hidden_states, *_local_routes(layer, dispatch_output.topk_output))
            return combine_input(hidden_states=output if self._factor == 1 else output.mul_(self._factor))

    return PluginMethod


def _discard(*args: Any, **kwargs: Any) -> None:
    pass
