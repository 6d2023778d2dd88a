"""A linear layer whose weights are expanded to plain numbers, for a device that cannot multiply them packed."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional

from moe_plugin.backends.gpu.linear import GpuLinear
from moe_plugin.core import reference
from moe_plugin.core.quantizing import SOURCE_FORMATS
from moe_plugin.core.weight import Weight

_BAND_WEIGHTS = 1 << 21  # decoding takes up to 34 bytes for each


class ExpandedLinear(GpuLinear):
    """One matrix of that dtype, which torch multiplies. It needs no compiler."""

    matrix: torch.Tensor
    bias: torch.Tensor | None

    def __init__(self, weights: Sequence[Weight], dtype: torch.dtype, device: torch.device) -> None:
        outputs = sum(weight._shape[1] for weight in weights)
        inputs = weights[0]._shape[2]
        matrix = torch.empty(outputs, inputs, dtype=dtype, device=device)
        super().__init__(inputs, outputs, matrix.device)
        bias = torch.zeros(self.outputs, dtype=dtype, device="cpu")
        first = 0
        for weight in weights:
            for values, own_bias in _bands(weight):
                rows = slice(first, first + len(values))
                matrix[rows].copy_(values.to(dtype))
                if own_bias is not None:
                    bias[rows] = own_bias
                first = rows.stop
        has_bias = any(weight._encoding.has_bias for weight in weights)
        self.register_buffer("matrix", matrix, persistent=False)
        self.register_buffer("bias", bias.to(device) if has_bias else None, persistent=False)
        self.kernel = f"{str(dtype).removeprefix('torch.')}/torch"
        self.nbytes = matrix.nbytes + (bias.nbytes if has_bias else 0)

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        matrix = self.matrix
        return functional.linear(x.to(matrix.dtype), matrix, self.bias).to(x.dtype)

    def look_up(self, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return functional.embedding(ids, self.matrix).to(dtype)


def _bands(weight: Weight) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
    """Yield the matrix as floats with its bias, a band of rows at a time."""
    _, rows, columns = weight._shape
    whole = weight._expert(0)
    if weight._format.name in SOURCE_FORMATS and whole.global_scale == 1:
        yield whole.data.view(weight._format.dtypes[0]), whole.bias
        return
    height = max(_BAND_WEIGHTS // columns, 1)
    for first in range(0, rows, height):
        parts: dict[str, Any] = {
            name: part[first : first + height] for name, part in vars(whole).items() if isinstance(part, torch.Tensor)
        }
        band = dataclasses.replace(whole, **parts)
        yield reference.dequantize_matrix(weight._encoding, band), band.bias
