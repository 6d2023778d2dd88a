"""A GPU's layers as torch ops, so that torch.compile leaves them whole.

The CPU's layers have ops of their own, in C++, which spare each call the cost of Python. Torch cannot choose between
the two by a tensor's device, since a Vulkan layer takes the CPU's tensors.
"""

import secrets
import weakref
from collections.abc import Callable
from typing import Any

import torch

from moe_plugin.core.routes import RouteFilter

# The layers, by their handles' numbers. An op calls a method of its layer, which checks the tensors.
_layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def register(layer: object) -> torch.Tensor:
    """Return the handle by which the ops find a layer.

    It is a tensor, since an integer would be frozen into compiled graphs. It is random, since a saved program holds
    it, and a counted one would name another layer in another process.
    """
    number = secrets.randbits(63)
    _layers[number] = layer
    return torch.tensor([number], device="cpu")


def require_suitable(are_suitable: bool) -> None:
    """Raise unless an op's tensors suit its layer, so that a direct call of the op cannot corrupt memory."""
    if not are_suitable:
        raise ValueError("a moe_plugin_device op got unsuitable tensors; call it through moe_plugin.Experts or Linear")


def _layer_of(handle: torch.Tensor) -> Any:
    layer = _layers.get(int(handle))
    if layer is None:
        raise RuntimeError(
            "these weights have been freed, or belong to another process; keep their Experts or Linear object alive, "
            "and export or trace a program in the process that runs it"
        )
    return layer


def _experts(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, handle: torch.Tensor, *route_filter: torch.Tensor | None
) -> torch.Tensor:
    return _layer_of(handle).run_experts(x, ids, weights, RouteFilter(*route_filter))


def _linear(x: torch.Tensor, handle: torch.Tensor, outputs: int) -> torch.Tensor:
    return _layer_of(handle).run_linear(x, outputs)


def _rows(ids: torch.Tensor, handle: torch.Tensor, columns: int, dtype: torch.dtype) -> torch.Tensor:
    return _layer_of(handle).run_rows(ids, columns, dtype)


_library = torch.library.Library("moe_plugin_device", "DEF")


def _define(schema: str, run: Callable[..., torch.Tensor], empty_result: Callable[..., torch.Tensor]) -> Any:
    """Define an op, and return it. `empty_result` tells torch's compiler the shape of what it returns."""
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moe_plugin_device::{name}", empty_result, lib=_library)
    return getattr(torch.ops.moe_plugin_device, name).default


experts = _define(
    "experts(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor handle, "
    "Tensor? is_padding=None, Tensor? real_rows=None, Tensor? expert_map=None) -> Tensor",
    _experts,
    lambda x, *_: x.new_empty(x.shape),
)
linear = _define(
    "linear(Tensor x, Tensor handle, SymInt outputs) -> Tensor",
    _linear,
    lambda x, _, outputs: x.new_empty(x.shape[0], outputs),
)
rows = _define(
    "rows(Tensor ids, Tensor handle, SymInt columns, ScalarType dtype) -> Tensor",
    _rows,
    lambda ids, _, columns, dtype: ids.new_empty(ids.shape[0], columns, dtype=dtype),
)
