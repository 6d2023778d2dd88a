"""A GPU's forward pass as a torch op, so that torch.compile leaves it whole."""

import secrets
import weakref
from typing import Protocol

import torch

from moe_plugin.core.routes import RouteFilter


class Runnable(Protocol):
    def run(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, route_filter: RouteFilter
    ) -> torch.Tensor: ...


_layers: weakref.WeakValueDictionary[int, Runnable] = weakref.WeakValueDictionary()


def register(layer: Runnable) -> torch.Tensor:
    """Return the handle by which the op finds a layer.

    It is a tensor, since an integer would be frozen into compiled graphs. It is random, since a saved program holds
    it, and a counted one would name another layer in another process.
    """
    number = secrets.randbits(63)
    _layers[number] = layer
    return torch.tensor([number], device="cpu")


def check(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, device: torch.device, width: int) -> None:
    """Raise unless the tensors suit the layer, so that a direct call of the op cannot corrupt memory."""
    tokens, _ = ids.shape
    are_on_device = x.device == ids.device == weights.device == device
    have_shapes = x.shape == (tokens, width) and weights.shape == ids.shape
    have_types = x.is_floating_point() and weights.is_floating_point() and not ids.is_floating_point()
    if not (are_on_device and have_shapes and have_types):
        raise ValueError("moe_plugin_device::experts got unsuitable tensors; call it through moe_plugin.Experts")


def _run(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    handle: torch.Tensor,
    *route_filter: torch.Tensor | None,
) -> torch.Tensor:
    layer = _layers.get(int(handle))
    if layer is None:
        raise RuntimeError(
            "these experts have been freed, or belong to another process; keep their Experts object alive, and export "
            "or trace a program in the process that runs it"
        )
    return layer.run(x, topk_ids, topk_weights, RouteFilter(*route_filter))


_library = torch.library.Library("moe_plugin_device", "DEF")
_library.define(
    "experts(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor handle, "
    "Tensor? is_padding=None, Tensor? real_rows=None, Tensor? expert_map=None) -> Tensor"
)
_library.impl("experts", _run, "CompositeExplicitAutograd")
torch.library.register_fake("moe_plugin_device::experts", lambda x, *_: x.new_empty(x.shape), lib=_library)
experts = torch.ops.moe_plugin_device.experts.default
