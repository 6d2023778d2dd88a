"""Builds the linear layers of the device on which an engine runs its model."""

import dataclasses
from collections.abc import Sequence

import torch

from moe_plugin.backends.base import Options
from moe_plugin.backends.cpu.linear import CpuLinear
from moe_plugin.backends.cpu.selection import tier_for_linear
from moe_plugin.backends.linear import PackedLinear
from moe_plugin.core import reference
from moe_plugin.core.lazy_weight import LazyWeight
from moe_plugin.core.weight import Weight
from moe_plugin.serving.engine_device import EngineDevice

_WEIGHTS_IN_BAND = 1 << 20  # which are decoded at once


class DenseDevice:
    """A device for which there are no kernels. Its weights are expanded, and torch multiplies them."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self._dtype = dtype

    def held_bytes(self, weights: int, packed_bytes: int, is_multiplied: bool) -> int:
        """Return how much of this device's memory a layer will take. Unless it is multiplied, it is an embedding."""
        return weights * self._dtype.itemsize

    def build(self, weights: Sequence[Weight], is_multiplied: bool) -> PackedLinear:
        return ExpandedLinear(weights, self.device, self._dtype)


class CpuDevice(DenseDevice):
    def __init__(self, dtype: torch.dtype, options: Options) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self._options = options

    def held_bytes(self, weights: int, packed_bytes: int, is_multiplied: bool) -> int:
        return packed_bytes

    def build(self, weights: Sequence[Weight], is_multiplied: bool) -> PackedLinear:
        return CpuLinear(weights, tier_for_linear(weights, self._options), self._options)


def open_device(device: torch.device, dtype: torch.dtype, engine: EngineDevice, options: Options) -> DenseDevice:
    """Return the best way to run dense layers on the engine's device."""
    return CpuDevice(dtype, options) if device.type == "cpu" else DenseDevice(device, dtype)


class ExpandedLinear(PackedLinear):
    """A linear layer whose weights are plain floats."""

    values: torch.Tensor

    def __init__(self, weights: Sequence[Weight], device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        counts = [weight._shape[1] for weight in weights]
        values = torch.empty(sum(counts), weights[0]._shape[2], dtype=dtype, device=device)
        for weight, target in zip(weights, values.split(counts), strict=True):
            _expand(weight, target)
        self.register_buffer("values", values, persistent=False)
        self.kernel = f"{str(dtype).removeprefix('torch.')}/torch"
        self.outputs = len(values)
        self.nbytes = values.nbytes

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(x, self.values)

    def rows(self, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return torch.nn.functional.embedding(ids, self.values).to(dtype)


def _expand(weight: Weight, target: torch.Tensor) -> None:
    """Decode a weight that has no zero points, a band of rows at a time."""
    matrix = weight._expert(0)
    height = max(_WEIGHTS_IN_BAND // target.shape[1], 1)
    for first in range(0, len(target), height):
        rows = slice(first, first + height)
        scale = None if matrix.scale is None else matrix.scale[rows]
        band = dataclasses.replace(matrix, data=matrix.data[rows], scale=scale)
        target[rows] = reference.dequantize(LazyWeight(weight, {0: band}.__getitem__), 0).to(target.dtype)
