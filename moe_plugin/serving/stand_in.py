"""A parameter with no memory, which tells its owner exactly what an engine's loader writes to it.

Engines slice checkpoints in many ways, and accept tensors that are too small or absent. Watching the writes themselves
proves that every element was loaded, whichever way it came, and lets memory be committed only when data arrives.
"""

from collections.abc import Callable
from typing import Any

import torch

from moe_plugin.util.errors import PluginError

# Takes the region, as a view of a meta tensor, and the value that it is set to.
Writer = Callable[[torch.Tensor, torch.Tensor], None]

_aten = torch.ops.aten
_WRITES = (_aten.copy_.default, _aten.fill_.Tensor)
_FILLS = (_aten.fill_.Scalar, _aten.zero_.default)


class StandIn(torch.Tensor):
    """A tensor that can only be viewed and written to. It passes each write on to a Writer."""

    _region: torch.Tensor
    _writer: Writer

    @staticmethod
    def __new__(cls: type["StandIn"], region: torch.Tensor, writer: Writer) -> "StandIn":
        self = torch.Tensor._make_wrapper_subclass(
            cls, region.shape, region.stride(), region.storage_offset(), dtype=region.dtype, device=torch.device("cpu")
        )
        self._region = region
        self._writer = writer
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StandIn({list(self.shape)}, {self.dtype})"

    def untyped_storage(self) -> torch.UntypedStorage:
        """Return the storage of a meta tensor. Engines note every parameter's, for reloading weights."""
        return self._region.untyped_storage()

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        target = args[0]
        if isinstance(target, StandIn) and operation in _WRITES:
            target._writer(target._region, args[1])
            return target
        if isinstance(target, StandIn) and operation in _FILLS:
            number = args[1] if len(args) > 1 else 0
            target._writer(target._region, torch.tensor(number, dtype=torch.float32, device="cpu"))
            return target
        if isinstance(target, StandIn) and operation.is_view:
            views = operation(target._region, *args[1:], **(kwargs or {}))
            if isinstance(views, torch.Tensor):
                return StandIn(views, target._writer)
            return [StandIn(view, target._writer) for view in views]
        if operation is _aten._to_copy.default and kwargs.get("device") == target._region.device:
            return operation(target._region, **kwargs)  # a meta tensor, which has no values either
        raise PluginError(
            f"moe-plugin: the engine used {operation} on packed weights, which it may only fill from a checkpoint. "
            "Use the default load format and no offloading option, or serve this model without --moe-placement."
        )


def discarding(declared: torch.Tensor) -> StandIn:
    """Return a stand-in that drops whatever is written to it."""
    return StandIn(declared, lambda *_: None)
