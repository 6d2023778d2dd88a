"""A GPU's linear layers as torch ops, so that torch.compile leaves them whole."""

import secrets
import weakref

import torch

from moe_plugin.backends.linear import PackedLinear
from moe_plugin.util.checks import FLOAT_DTYPES

_UNSUITABLE = "moe_plugin_device::{} got unsuitable tensors; call it through moe_plugin.Linear"


class GpuLinear(PackedLinear):
    """A linear layer that a compiled graph sees only as a handle and a size.

    So a cached graph suits a later process, even one whose check at start chooses another way to multiply.
    """

    handle: torch.Tensor

    def __init__(self, inputs: int, outputs: int, device: torch.device) -> None:
        super().__init__()
        self.inputs = inputs
        self.outputs = outputs
        self.device = device
        number = secrets.randbits(63)  # a counted one would name another layer in another process
        _layers[number] = self
        self.register_buffer("handle", torch.tensor([number], device="cpu"), persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _linear(x, self.handle, self.outputs)

    def rows(self, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return _rows(ids, self.handle, self.inputs, dtype)

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        """Do the work of `forward`, for inputs that have been checked. The result is contiguous."""
        raise NotImplementedError

    def look_up(self, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Do the work of `rows`, for ids that have been checked. The result is contiguous."""
        raise NotImplementedError


_layers: weakref.WeakValueDictionary[int, GpuLinear] = weakref.WeakValueDictionary()


def _layer_of(handle: torch.Tensor) -> GpuLinear:
    layer = _layers.get(int(handle))
    if layer is None:
        raise RuntimeError(
            "this linear layer has been freed, or belongs to another process; keep its Linear object alive, and export "
            "or trace a program in the process that runs it"
        )
    return layer


def _multiply(x: torch.Tensor, handle: torch.Tensor, outputs: int) -> torch.Tensor:
    layer = _layer_of(handle)
    has_sizes = x.shape[1:] == (layer.inputs,) and outputs == layer.outputs
    if not (has_sizes and x.dtype in FLOAT_DTYPES and x.device == layer.device):
        raise ValueError(_UNSUITABLE.format("linear"))
    return layer.multiply(x)


def _look_up(ids: torch.Tensor, handle: torch.Tensor, columns: int, dtype: torch.dtype) -> torch.Tensor:
    layer = _layer_of(handle)
    has_types = ids.dtype in (torch.int32, torch.int64) and dtype in FLOAT_DTYPES
    if not (has_types and ids.dim() == 1 and columns == layer.inputs and ids.device == layer.device):
        raise ValueError(_UNSUITABLE.format("rows"))
    return layer.look_up(ids, dtype)


_library = torch.library.Library("moe_plugin_device", "FRAGMENT")
_library.define("linear(Tensor x, Tensor handle, SymInt outputs) -> Tensor")
_library.define("rows(Tensor ids, Tensor handle, SymInt columns, ScalarType dtype) -> Tensor")
_library.impl("linear", _multiply, "CompositeExplicitAutograd")
_library.impl("rows", _look_up, "CompositeExplicitAutograd")
torch.library.register_fake(
    "moe_plugin_device::linear", lambda x, _, outputs: x.new_empty(x.shape[0], outputs), lib=_library
)
torch.library.register_fake(
    "moe_plugin_device::rows",
    lambda ids, _, columns, dtype: ids.new_empty(ids.shape[0], columns, dtype=dtype),
    lib=_library,
)
_linear = torch.ops.moe_plugin_device.linear.default
_rows = torch.ops.moe_plugin_device.rows.default
