"""The method that the plugin gives an engine's linear layers, its head and its embedding."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from moe_plugin.backends.linear import PackedLinear
from moe_plugin.checkpoint.gguf.dense.matrix import NO_INPUT


class FittedLinear(torch.nn.Module):
    """A packed linear layer, fitted to the inputs and outputs that the engine's layer has."""

    inputs: torch.Tensor | None

    def __init__(self, linear: PackedLinear, inputs: torch.Tensor | None, padding: int, device: torch.device) -> None:
        super().__init__()
        self.linear = linear
        self._padding = padding
        self._needs_zero_input = inputs is not None and bool((inputs == NO_INPUT).any())
        if inputs is not None and self._needs_zero_input:
            inputs = inputs - NO_INPUT  # the zero goes before the first input
        self.register_buffer("inputs", None if inputs is None else inputs.to(device), persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self._needs_zero_input:
            x = torch.nn.functional.pad(x, (1, 0))
        if self.inputs is not None:
            x = x.index_select(1, self.inputs)
        out = self.linear.forward(x)
        return torch.nn.functional.pad(out, (0, self._padding)) if self._padding else out


class DenseMethod:
    """Multiplies and looks up through the modules that `finish` gives a layer."""

    requires_device_loading = False

    def __init__(self, finish: Callable[[], None]) -> None:
        self._finish = finish

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing. A layer gets this method only once its weight has been declared."""

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        layer.weight = embed_tokens.weight
        return layer

    def process_weights_after_loading(self, layer: Any) -> None:
        self._finish()

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if x.dim() == 2:
            out = layer.packed_product.forward(x)
        else:
            out = layer.packed_product.forward(x.reshape(-1, x.shape[-1]))
            out = out.view(*x.shape[:-1], out.shape[1])
        return out if bias is None else out + bias

    def embedding(self, layer: Any, ids: torch.Tensor) -> torch.Tensor:
        rows = layer.packed_table.rows(ids.flatten(), layer.weight.dtype)
        return rows.view(*ids.shape, rows.shape[1])  # vLLM's compiler breaks a call that takes a whole shape


def follow_shared_weights(draft: torch.nn.Module, model: torch.nn.Module) -> None:
    """Give a draft's layers the packed matrices of those layers of the model whose empty weights they have taken."""
    packed = [layer for layer in model.modules() if isinstance(getattr(layer, "quant_method", None), DenseMethod)]
    for layer in list(draft.modules()):
        for source in packed:
            if getattr(layer, "weight", None) is source.weight:
                for name in ("quant_method", "packed_product", "packed_table"):
                    if hasattr(source, name):
                        setattr(layer, name, getattr(source, name))


@functools.cache
def method_class(base: type) -> type[DenseMethod]:
    """Return the class of the method for an engine whose methods derive from `base`."""
    return type("PackedDenseMethod", (DenseMethod, base), {})
