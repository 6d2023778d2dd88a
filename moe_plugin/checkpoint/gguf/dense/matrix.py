"""A quantized matrix of a GGUF file that behaves like a tensor of floats.

Undoing the converter permutes and joins matrices, and an engine's loader then fuses and shards them. Both do so with
torch's own operations, which here only rearrange the numbers of rows and columns. So what arrives at a layer says which
of the file's bytes this rank needs, and the plugin need not know how any engine divides a model.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from moe_plugin.core.formats import Format
from moe_plugin.core.weight import Weight
from moe_plugin.util.checks import FLOAT_DTYPES
from moe_plugin.util.errors import PluginError

NO_INPUT = -1  # stands for a column that is to be multiplied by zero

_aten = torch.ops.aten
_COPIES = (_aten.detach.default, _aten.alias.default, _aten.clone.default)
_SPLITS = (_aten.split.Tensor, _aten.split_with_sizes.default)
_SELECTIONS = (_aten.slice.Tensor, _aten.index_select.default)
_WEIGHTS_IN_BAND = 1 << 20  # which are decoded at once


@dataclass(frozen=True)
class StoredRows:
    """The rows of one of the file's tensors."""

    format: Format
    data: torch.Tensor  # [rows, bytes], on the meta device if only the headers are at hand
    scale: float = 1


class FileMatrix(torch.Tensor):
    """Chosen rows and columns of stored tensors. Any operation that needs its values decodes them."""

    _sources: tuple[StoredRows, ...]
    _rows: torch.Tensor  # numbered through the sources, one under another
    _columns: torch.Tensor

    @staticmethod
    def __new__(
        cls,
        sources: Sequence[StoredRows],
        rows: torch.Tensor,
        columns: torch.Tensor,
        dtype: torch.dtype = torch.bfloat16,
    ) -> "FileMatrix":
        shape = (len(rows), len(columns))
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        self._sources = tuple(sources)
        self._rows = rows
        self._columns = columns
        return self

    @classmethod
    def of(cls, source: StoredRows, columns: int) -> "FileMatrix":
        return cls([source], _numbers(len(source.data)), _numbers(columns))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FileMatrix({list(self.shape)}, {'+'.join(source.format.name for source in self._sources)})"

    @property
    def source_bytes(self) -> int:
        """The bytes that its weights have in the file."""
        return sum(len(rows) * source.format.row_bytes(self.shape[1]) for source, rows in self._runs())

    def zeros(self, rows: int) -> "FileMatrix":
        """Return rows of zeros in the same format, with which it can be joined."""
        like = self._sources[0]
        source = StoredRows(like.format, like.data.new_zeros(1, like.data.shape[1]), like.scale)
        return FileMatrix([source], torch.zeros(rows, dtype=torch.int64, device="cpu"), self._columns, self.dtype)

    def packable(self) -> tuple[list[Weight], torch.Tensor | None]:
        """Return its rows as weights that are still quantized, and which input each of their columns takes.

        A block cannot be cut or rearranged. Where the columns would have that, every block that they touch is kept
        whole, and the inputs are rearranged instead. Otherwise the second value is None.
        """
        unit = math.lcm(*(source.format.unit_columns for source in self._sources))
        blocks = (self._columns // unit).unique_consecutive()
        inputs = None
        if not _columns_of(blocks, unit).equal(self._columns):
            blocks, places = (self._columns // unit).unique(return_inverse=True)
            inputs = torch.full((len(blocks) * unit,), NO_INPUT, device="cpu")
            inputs[places * unit + self._columns % unit] = _numbers(len(self._columns))

        weights = []
        for (format, scale), runs in itertools.groupby(self._runs(), lambda run: (run[0].format, run[0].scale)):
            parts = [_blocks_of(_select(source.data, 0, rows), format, blocks, unit) for source, rows in runs]
            weights.append(_as_weight(format, parts[0] if len(parts) == 1 else torch.cat(parts), scale))
        return weights, inputs

    def decoded(self, dtype: torch.dtype) -> torch.Tensor:
        if self._sources[0].data.is_meta:
            return torch.empty(self.shape, dtype=dtype, device="meta")
        return self._decode_into(torch.empty(self.shape, dtype=dtype, device="cpu"))

    def _decode_into(self, target: torch.Tensor) -> torch.Tensor:
        if target.dtype not in (*FLOAT_DTYPES, torch.float64) or target.shape != self.shape:
            raise PluginError(
                f"moe-plugin: the engine wants a matrix of {list(self.shape)} from the GGUF file as {target.dtype} "
                f"{list(target.shape)}. Serve the model that the file was made from, with no --quantization."
            )
        first = 0
        for source, rows in self._runs():
            for band in rows.split(max(_WEIGHTS_IN_BAND // self.shape[1], 1)):
                values = source.format.decode(_select(source.data, 0, band).contiguous())
                target[first : first + len(band)] = _select(values, 1, self._columns) * source.scale
                first += len(band)
        return target

    def _runs(self) -> Iterator[tuple[StoredRows, torch.Tensor]]:
        """Yield each run of rows that come from one source, with their numbers in it."""
        starts = list(itertools.accumulate((len(source.data) for source in self._sources), initial=0))
        source_of_row = torch.bucketize(self._rows, torch.tensor(starts[1:], device="cpu"), right=True)
        numbers, lengths = source_of_row.unique_consecutive(return_counts=True)
        for number, rows in zip(numbers.tolist(), self._rows.split(lengths.tolist()), strict=True):
            yield self._sources[number], rows - starts[number]

    def _along(self, dimension: int, numbers: torch.Tensor) -> "FileMatrix":
        """Return the matrix that has these numbers in place of those of its rows, or of its columns."""
        if dimension % 2 == 0:
            return FileMatrix(self._sources, numbers, self._columns, self.dtype)
        return FileMatrix(self._sources, self._rows, numbers, self.dtype)

    def _numbers_along(self, dimension: int) -> torch.Tensor:
        return self._columns if dimension % 2 else self._rows

    def _rearranged(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return the result of an operation that needs no values, or NotImplemented for any other."""
        if operation in _COPIES or (operation is _aten.view.default and tuple(args[0]) == self.shape):
            return self._along(0, self._rows)
        if operation is _aten._to_copy.default and kwargs.get("device", self.device) == self.device:
            dtype = kwargs.get("dtype", self.dtype)
            if dtype in FLOAT_DTYPES:
                return FileMatrix(self._sources, self._rows, self._columns, dtype)
        if operation in _SELECTIONS and args:
            dimension, *others = args
            return self._along(dimension, operation(self._numbers_along(dimension), 0, *others))
        if operation in _SPLITS:
            dimension = args[1] if len(args) > 1 else 0
            return [self._along(dimension, part) for part in operation(self._numbers_along(dimension), args[0])]
        return NotImplemented

    @staticmethod
    def _joined(matrices: Sequence[Any], dimension: int = 0) -> Any:
        """Return matrices one under another, or NotImplemented if that takes their values."""
        if dimension % 2 or not all(isinstance(matrix, FileMatrix) for matrix in matrices):
            return NotImplemented
        if not all(matrix._columns.equal(matrices[0]._columns) for matrix in matrices):
            return NotImplemented
        sources: list[StoredRows] = []
        rows = []
        for matrix in matrices:
            rows.append(matrix._rows + sum(len(source.data) for source in sources))
            sources += matrix._sources
        return FileMatrix(sources, torch.cat(rows), matrices[0]._columns, matrices[0].dtype)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first, *others = args
        if isinstance(first, FileMatrix) and operation._schema.is_mutable:
            raise PluginError(
                f"moe-plugin: the engine changes a matrix of the GGUF file in place, with {operation}. "
                "Serve this model from its own checkpoint."
            )
        if operation is _aten.copy_.default:
            return others[0]._decode_into(first)
        result = NotImplemented
        if operation is _aten.cat.default:
            result = cls._joined(*args)
        elif isinstance(first, FileMatrix):
            result = first._rearranged(operation, others, kwargs)
        if result is NotImplemented:  # in inference mode, `narrow` and its like arrive whole
            result = operation.decompose(*args, **kwargs)
        if result is NotImplemented:
            args, kwargs = tree_map_only(FileMatrix, lambda matrix: matrix.decoded(matrix.dtype), (args, kwargs))
            result = operation(*args, **kwargs)
        return result


def _numbers(count: int) -> torch.Tensor:
    return torch.arange(count, device="cpu")


def _columns_of(blocks: torch.Tensor, unit: int) -> torch.Tensor:
    return (blocks[:, None] * unit + _numbers(unit)).flatten()


def _select(tensor: torch.Tensor, dimension: int, numbers: torch.Tensor) -> torch.Tensor:
    """Return these entries along a dimension. If they are consecutive, nothing is copied."""
    if bool((numbers.diff() == 1).all()):
        return tensor.narrow(dimension, int(numbers[0]), len(numbers))
    return tensor.index_select(dimension, numbers)


def _blocks_of(rows: torch.Tensor, format: Format, blocks: torch.Tensor, unit: int) -> torch.Tensor:
    """Return rows that have only these blocks of `unit` columns, after any scale of their own."""
    prefix = format.row_prefix_bytes
    kept = prefix + _columns_of(blocks, format.row_bytes(unit) - prefix)
    return _select(rows, 1, torch.cat([_numbers(prefix), kept]))


def _as_weight(format: Format, data: torch.Tensor, scale: float) -> Weight:
    factor = None if scale == 1 else torch.tensor([scale], dtype=torch.float32, device="cpu")
    data = data.view(format.dtypes[0])[None]
    if not format.scales:
        return Weight(format.name, data, global_scale=factor)
    # F8_E4M3 has no scale but the matrix's, so its one block has a scale of 1.
    one = torch.ones(1, 1, 1, dtype=torch.float32, device="cpu")
    return Weight(format.name, data, one, block=(data.shape[1], data.shape[2]), global_scale=factor)
