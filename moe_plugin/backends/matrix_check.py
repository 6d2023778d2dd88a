"""The matrix on which a linear layer's kernel is checked, on the user's own hardware, before it is trusted."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Self

import torch

from moe_plugin.backends.base import Options
from moe_plugin.backends.kernel_check import (
    EVERY_DTYPE,
    ROUTE_COUNTS,
    checked_width,
    fitted,
    random_inputs,
    require_agreement,
)
from moe_plugin.core import reference, samples
from moe_plugin.core.formats import TILE_ROWS
from moe_plugin.core.weight import Encoding, Weight

_ROWS = 7 * TILE_ROWS  # a whole strip, and a part of one


@dataclasses.dataclass(frozen=True)
class MatrixChoice:
    """Everything that decides which code multiplies a matrix."""

    encoding: Encoding
    columns: int
    precision: str
    dtypes: tuple[torch.dtype, ...]  # of the inputs

    @classmethod
    def of(cls, weight: Weight, options: Options) -> Self:
        columns = weight._shape[2]
        width = checked_width(columns)
        encoding = fitted(weight._encoding, keeps_columns=width == columns)
        assert encoding
        return cls(encoding, width, options.precision, (options.dtype,) if options.dtype else EVERY_DTYPE)


class MatrixCheck:
    """A random matrix, with inputs for it."""

    def __init__(self, choice: MatrixChoice) -> None:
        self._choice = choice
        generator = torch.Generator().manual_seed(0)
        with torch.device("cpu"):
            self.weight = samples.random_weight(choice.encoding, 1, _ROWS, choice.columns, generator)
            self._x = random_inputs(sum(ROUTE_COUNTS), choice.columns, generator)
            self._values = reference.dequantize(self.weight, 0)

    def verify(self, multiply: Callable[[torch.Tensor], torch.Tensor], kernel: str, remedy: str) -> None:
        """Raise FailedCheckError unless calls of each size agree with float64. The dtypes take turns."""
        bias = self.weight._expert(0).bias
        for rows, dtype in zip(self._x.split(ROUTE_COUNTS), itertools.cycle(self._choice.dtypes)):
            x = rows.to(dtype)
            expected = x.double() @ self._values.T + (0 if bias is None else bias)
            case = f"for {len(x)} tokens of {dtype}"
            require_agreement(kernel, multiply(x), expected, self._choice.precision, case, remedy)

    def verify_rows(self, rows: Callable[[torch.Tensor, torch.dtype], torch.Tensor], kernel: str, remedy: str) -> None:
        """Raise FailedCheckError unless the rows that an embedding would look up agree with float64."""
        ids = torch.arange(_ROWS - 1, 0, -3, device="cpu")
        require_agreement(kernel, rows(ids, torch.float32), self._values[ids], "precise", "for an embedding", remedy)
