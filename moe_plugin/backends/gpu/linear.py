"""A linear layer on a GPU."""

import torch

from moe_plugin.backends.gpu import ops
from moe_plugin.backends.linear import PackedLinear
from moe_plugin.util.checks import FLOAT_DTYPES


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
        self.register_buffer("handle", ops.register(self), persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ops.linear(x, self.handle, self.outputs)

    def rows(self, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return ops.rows(ids, self.handle, self.inputs, dtype)

    def run_linear(self, x: torch.Tensor, outputs: int) -> torch.Tensor:
        """Check the inputs and multiply them. This is the body of the op that `forward` calls."""
        has_sizes = x.shape[1:] == (self.inputs,) and outputs == self.outputs
        ops.require_suitable(has_sizes and x.dtype in FLOAT_DTYPES and x.device == self.device)
        return self.multiply(x)

    def run_rows(self, ids: torch.Tensor, columns: int, dtype: torch.dtype) -> torch.Tensor:
        """Check the ids and look them up. This is the body of the op that `rows` calls."""
        has_types = ids.dtype in (torch.int32, torch.int64) and dtype in FLOAT_DTYPES
        ops.require_suitable(has_types and ids.dim() == 1 and columns == self.inputs and ids.device == self.device)
        return self.look_up(ids, dtype)

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        """Return the contiguous products of inputs that have been checked."""
        raise NotImplementedError

    def look_up(self, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Return the contiguous rows for ids that have been checked."""
        raise NotImplementedError
