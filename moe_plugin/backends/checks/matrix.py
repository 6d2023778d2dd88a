"""The check of one matrix. It has the encoding, the width and the dtype of the matrix that is to run, with few rows."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Self

import torch

from moe_plugin.backends.base import Options
from moe_plugin.backends.checks.tolerance import require_agreement
from moe_plugin.core import reference, samples
from moe_plugin.core.formats import STEP_COLUMNS, TILE_ROWS
from moe_plugin.core.weight import Encoding, Weight

MIN_WIDTH = 256  # a whole number of every format's blocks
MAX_WIDTH = 16384  # a wider matrix is checked at this width
# Inputs that are multiplied at once: enough to take every variant of the decode path, and the prefill path.
INPUT_COUNTS = (*range(1, 11), 21)

_EVERY_DTYPE = (torch.float32, torch.bfloat16, torch.float16)
_ROWS = 7 * TILE_ROWS  # a whole strip, and a part of one


@dataclasses.dataclass(frozen=True)
class MatrixChoice:
    """Everything that decides which code multiplies a matrix."""

    encoding: Encoding
    columns: int
    precision: str
    dtypes: tuple[torch.dtype, ...]  # of the inputs

    @classmethod
    def of(cls, encoding: Encoding, columns: int | None, options: Options) -> Self:
        """Return the choice for a matrix with that many columns. With None, it is checked at the least width."""
        width = min(max(columns or 0, MIN_WIDTH), MAX_WIDTH)
        dtypes = (options.dtype,) if options.dtype else _EVERY_DTYPE
        return cls(fitted(encoding, keeps_columns=width == columns), width, options.precision, dtypes)

    @classmethod
    def of_weight(cls, weight: Weight, options: Options) -> Self:
        return cls.of(weight._encoding, weight._shape[2], options)

    def random_matrices(self, count: int, rows: int, generator: torch.Generator) -> tuple[Weight, list[torch.Tensor]]:
        """Return a weight of that many random matrices, and each of them in float64.

        They are overlapping runs of one matrix's rows, since decoding is most of a check's time.
        """
        starts = range(0, TILE_ROWS * count, TILE_ROWS)
        whole = samples.random_weight(self.encoding, 1, starts[-1] + rows, self.columns, generator)
        values = reference.dequantize(whole, 0)
        return samples.runs_of_rows(whole, starts, rows), [values[start : start + rows] for start in starts]

    def random_inputs(self, tokens: int, generator: torch.Generator) -> torch.Tensor:
        """Return rows of inputs, of which some have an outlier."""
        x = torch.randn(tokens, self.columns, generator=generator, dtype=torch.float32)
        x[1::8] /= 8
        x[1::8, 37] = 16  # so large that its neighbours get a second term
        return x


def fitted(encoding: Encoding, keeps_columns: bool) -> Encoding:
    """Return the encoding with blocks that suit the check's matrix, where they span whole rows or columns."""
    if encoding.block is None:
        return encoding
    rows, columns = encoding.block
    suits_the_width = MIN_WIDTH % columns == 0 and (columns >= STEP_COLUMNS or not encoding.format.multiplies_floats)
    if not keeps_columns and not suits_the_width:
        columns = STEP_COLUMNS // 2 if encoding.is_narrow else MIN_WIDTH
    return dataclasses.replace(encoding, block=(1 if rows == 1 else TILE_ROWS, columns))


class MatrixCheck:
    """A random matrix, with inputs for it."""

    def __init__(self, choice: MatrixChoice) -> None:
        self._choice = choice
        generator = torch.Generator().manual_seed(0)
        with torch.device("cpu"):
            self.weight, (self._values,) = choice.random_matrices(1, _ROWS, generator)
            self._x = choice.random_inputs(sum(INPUT_COUNTS), generator)

    def verify(self, multiply: Callable[[torch.Tensor], torch.Tensor], kernel: str, remedy: str) -> None:
        """Raise FailedCheckError unless calls of each size agree with float64. The dtypes take turns."""
        bias = self.weight._expert(0).bias
        for rows, dtype in zip(self._x.split(INPUT_COUNTS), itertools.cycle(self._choice.dtypes)):
            x = rows.to(dtype)
            expected = x.double() @ self._values.T + (0 if bias is None else bias)
            case = f"for {len(x)} tokens of {dtype}"
            require_agreement(kernel, multiply(x), expected, self._choice.precision, case, remedy)

    def verify_rows(self, rows: Callable[[torch.Tensor, torch.dtype], torch.Tensor], kernel: str, remedy: str) -> None:
        """Raise FailedCheckError unless the rows that an embedding would look up agree with float64."""
        ids = torch.arange(_ROWS - 1, 0, -3, device="cpu")
        require_agreement(kernel, rows(ids, torch.float32), self._values[ids], "precise", "for an embedding", remedy)
