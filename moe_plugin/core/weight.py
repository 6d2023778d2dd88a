"""One projection of every expert, as a checkpoint stores it."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch

from moe_plugin.core.formats import FORMATS, INTERLEAVED, STEP_COLUMNS, TILE_ROWS, Codec, Format
from moe_plugin.util.checks import (
    FLOAT_DTYPES,
    check_choice,
    check_storage,
    check_tensor,
    is_count,
    listed,
    shape_error,
)
from moe_plugin.util.rounding import ceil_div

PerExpert = torch.Tensor | Sequence[torch.Tensor]

_INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_MAX_SIZE = 1 << 24  # keeps every offset within a tile in 32 bits


@dataclass(frozen=True)
class Encoding:
    """Everything about a weight that selects code in a kernel."""

    format: Format
    block: tuple[int, int] | None = None
    scale_dtype: torch.dtype | None = None
    has_zero_point: bool = False
    has_bias: bool = False
    is_recoded: bool = False

    @property
    def is_narrow(self) -> bool:
        """Whether a group of columns ends within a kernel's step. Such groups are packed in twos."""
        return bool(self.format.narrow_codecs and self.block and self.block[1] % STEP_COLUMNS)

    def block_columns(self, columns: int) -> int:
        """Return the width of the blocks that the codec packs, in a matrix of that many columns."""
        if self.format.packed_columns:
            return self.format.packed_columns
        if not self.block:
            return columns
        return 2 * self.block[1] if self.is_narrow else self.block[1]

    @property
    def recoded(self) -> "Encoding":
        """The encoding that uses the format's recoded codec. It is unchanged if the format has none."""
        return replace(self, is_recoded=bool(self.format.recoded_codec))

    @property
    def codec(self) -> Codec:
        """The one of the format's codecs that packs and decodes this encoding."""
        if self.is_recoded and self.format.recoded_codec:
            return self.format.recoded_codec
        if self.format.tile_scale_codec and self.block and self.block[0] > 1:
            return self.format.tile_scale_codec
        if self.is_narrow:
            without_zero_point, with_zero_point = self.format.narrow_codecs
            return with_zero_point if self.has_zero_point else without_zero_point
        if self.has_zero_point and self.format.zero_point_codec:
            return self.format.zero_point_codec
        return self.format.codec


@dataclass(frozen=True)
class SourceMatrix:
    """One matrix of a Weight before it is packed: on the CPU, and with contiguous rows."""

    data: torch.Tensor  # uint8 [N, bytes]
    scale: torch.Tensor | None  # [N, blocks]
    zero_point: torch.Tensor | None  # uint8 [N, blocks]
    global_scale: float
    bias: torch.Tensor | None  # float32 [N]


class Weight:
    """One projection of every expert. Nothing is copied until `Experts` packs it.

    Every tensor is either `[E, ...]` with any strides or a list of E tensors.

    Args:
        format: a name from docs/formats.md, such as "int4".
        data: `[E, N, stored K]`.
        scale: `[E, blocks down, blocks across]`, for the formats that have one.
        block: the (rows, columns) that share a scale.
        zero_point: unpacked integers, shaped like `scale`.
        global_scale: `[E]`, a multiplier.
        bias: `[E, N]`.
    """

    def __init__(
        self,
        format: str,
        data: PerExpert,
        scale: PerExpert | None = None,
        *,
        block: tuple[int, int] | None = None,
        zero_point: PerExpert | None = None,
        global_scale: PerExpert | None = None,
        bias: PerExpert | None = None,
    ) -> None:
        check_choice("format", format, [*FORMATS, *INTERLEAVED])
        self._interleaving = INTERLEAVED.get(format)
        self._format = self._interleaving.format if self._interleaving else FORMATS[format]
        self._data = _split(f"{format} data", data, self._format.dtypes, "[E, N, stored K]", 2)
        self._shape = self._logical_shape()
        if self._interleaving and not self._interleaving.fits(*self._shape[1:]):
            raise ValueError(
                f"{format} data: expected N to be a multiple of {self._interleaving.rows} and K of "
                f"{self._interleaving.columns}, got {list(self._shape)}"
            )
        self._scale = self._zero_point = self._global_scale = self._bias = None
        if self._format.scales:
            block = self._checked_block(block)
            self._scale = self._checked_scale(scale, block)
        elif scale is not None or block is not None:
            raise ValueError(f"{format} {'block' if scale is None else 'scale'}: expected None, the format has none")
        if zero_point is not None:
            self._zero_point = self._checked_zero_point(zero_point)
        if global_scale is not None:
            self._global_scale = self._shaped("global_scale", global_scale, (*FLOAT_DTYPES, torch.float64), ())
        if bias is not None:
            self._bias = self._shaped("bias", bias, FLOAT_DTYPES, self._shape[1:2])
        scale_dtype = self._scale[0].dtype if self._scale else None
        self._encoding = Encoding(self._format, block, scale_dtype, zero_point is not None, bias is not None)

    def __repr__(self) -> str:
        return f"<Weight {self._format.name} {list(self._shape)}>"

    def _recoded(self) -> "Weight":
        """Return a weight with the same tensors, which will be packed by the format's recoded codec."""
        other = copy.copy(self)
        other._encoding = self._encoding.recoded
        return other

    def _expert(self, index: int) -> SourceMatrix:
        """Return one expert's matrix, in plain rows and with a row of scales for each."""
        scale = zero_point = bias = None
        if self._scale:
            assert self._encoding.block
            scale = _with_contiguous_rows(self._scale[index])
            block_rows = self._encoding.block[0]
            if block_rows > 1:
                scale = scale[torch.arange(self._shape[1], device="cpu") // block_rows]
        if self._zero_point:
            zero_point = _with_contiguous_rows(self._zero_point[index].to(torch.uint8))
        if self._bias:
            bias = self._bias[index].to("cpu", torch.float32).clone(memory_format=torch.contiguous_format)
        global_scale = float(self._global_scale[index]) if self._global_scale else 1.0
        data = _with_contiguous_rows(self._data[index]).view(torch.uint8)
        if self._interleaving:
            data = self._interleaving.undo(data)
        return SourceMatrix(data, scale, zero_point, global_scale, bias)

    @property
    def _parts(self) -> list[list[torch.Tensor]]:
        """The data, scales and so on that this weight has, each as a tensor for every expert."""
        return [part for part in (self._data, self._scale, self._zero_point, self._global_scale, self._bias) if part]

    @property
    def _source_bytes(self) -> int:
        return sum(len(part) * part[0].nbytes for part in self._parts)

    @property
    def _is_meta(self) -> bool:
        """Whether any tensor is on the meta device. Such a weight only gives shapes, and cannot be packed."""
        return any(tensor.is_meta for part in self._parts for tensor in part)

    def _logical_shape(self) -> tuple[int, int, int]:
        """Return `(E, N, K)`, where K counts values and not the elements that store them."""
        format = self._format
        first = self._data[0]
        rows = first.shape[0]
        row_bytes = first.shape[1] * first.element_size()
        units, left_over = divmod(row_bytes - format.row_prefix_bytes, format.unit_bytes)
        if left_over:
            prefix = f"a {format.row_prefix_bytes}-byte scale and " if format.row_prefix_bytes else ""
            raise ValueError(
                f"{format.name} data: expected rows of {prefix}whole {format.unit_bytes}-byte blocks, "
                f"got {row_bytes} bytes"
            )
        shape = (len(self._data), rows, units * format.unit_columns)
        if not all(0 < size <= _MAX_SIZE for size in shape):
            raise ValueError(f"{format.name} data: expected E, N and K from 1 to {_MAX_SIZE}, got {list(shape)}")
        return shape

    def _checked_block(self, block: object) -> tuple[int, int]:
        """Return the rows and columns that share a scale, or raise if the format does not allow them."""
        name = self._format.name
        scales = self._format.scales
        _, rows, columns = self._shape
        assert scales
        block = scales.default_block if block is None else block
        if not (isinstance(block, Sequence) and len(block) == 2 and all(map(is_count, block))):
            raise ValueError(f"{name} block: expected (rows, columns) as positive integers, got {block!r}")
        height, width = block
        if scales.column_multiple is None:
            expected = str(scales.default_block)
            valid = (height, width) == scales.default_block
        elif scales.ragged:
            expected = (
                f"1, all or a multiple of {TILE_ROWS} rows, by all or a multiple of {scales.column_multiple} columns"
            )
            is_valid_height = height == 1 or height % TILE_ROWS == 0 or height >= rows
            is_valid_width = width % scales.column_multiple == 0 or width >= columns
            valid = is_valid_height and is_valid_width
        else:
            expected = f"one row by a multiple of {scales.column_multiple} columns"
            valid = height == 1 and width % scales.column_multiple == 0
        if not valid:
            raise ValueError(f"{name} block: expected {expected}, got {(height, width)}")
        if scales.ragged:
            return min(height, rows), min(width, columns)
        if columns % width:
            raise ValueError(f"{name} data: expected K to be a multiple of the block's {width} columns, got {columns}")
        return height, width

    def _checked_scale(self, scale: PerExpert | None, block: tuple[int, int]) -> list[torch.Tensor]:
        """Return each expert's scales, without any padding of their rows."""
        name = f"{self._format.name} scale"
        scales = self._format.scales
        experts, rows, columns = self._shape
        assert scales
        expected = [experts, ceil_div(rows, block[0]), ceil_div(columns, block[1])]
        if scale is None:
            raise ValueError(f"{name}: expected a tensor of shape {expected}, got None")
        parts = _split(name, scale, scales.dtypes, expected, 2)
        got = [len(parts), *parts[0].shape]
        is_padded = scales.ragged and got[:2] == expected[:2] and got[2] > expected[2]
        if got != expected and not is_padded:
            hint = f" (for data of {list(self._shape)} and block={block}; pass `block` if yours differs)"
            raise shape_error(name, expected, got, hint)
        return [part[:, : expected[2]] for part in parts]

    def _checked_zero_point(self, zero_point: PerExpert) -> list[torch.Tensor]:
        format = self._format
        if not (format.zero_point_codec and self._scale):
            raise ValueError(f"{format.name} zero_point: expected None, the format has none")
        parts = self._shaped("zero_point", zero_point, _INTEGER_DTYPES, self._scale[0].shape)
        if any(part.is_meta for part in parts):
            return parts
        low = min(int(part.min()) for part in parts)
        high = max(int(part.max()) for part in parts)
        limit = min(2 * format.default_zero_point, 255)
        if low < 0 or high > limit:
            raise ValueError(
                f"{format.name} zero_point: expected unpacked, unsigned values from 0 to {limit}, got {low} to {high}"
            )
        return parts

    def _shaped(
        self, name: str, value: PerExpert, dtypes: Collection[torch.dtype], shape: Sequence[int]
    ) -> list[torch.Tensor]:
        """Return a tensor for each expert, or raise unless each has that shape and one of those dtypes."""
        name = f"{self._format.name} {name}"
        expected = [self._shape[0], *shape]
        parts = _split(name, value, dtypes, expected, len(shape))
        got = [len(parts), *parts[0].shape]
        if got != expected:
            raise shape_error(name, expected, got)
        return parts


def _split(name: str, value: object, dtypes: Collection[torch.dtype], shape: object, dims: int) -> list[torch.Tensor]:
    """Return a tensor for each expert, or raise unless all are alike and have `dims` dimensions."""

    def checked(name: str, tensor: object) -> torch.Tensor:
        plain = check_tensor(name, tensor, dtypes)
        check_storage(name, plain)
        return plain

    if isinstance(value, list | tuple):
        parts = [checked(f"{name}[{index}]", part).detach() for index, part in enumerate(value)]
    elif isinstance(value, torch.Tensor):
        if checked(name, value).dim() != dims + 1:
            raise shape_error(name, shape, value.shape)
        parts = list(value.detach().unbind())
    else:
        raise TypeError(f"{name}: expected a tensor or a list of one for each expert, got {type(value).__name__}")
    if not parts:
        raise ValueError(f"{name}: expected at least one expert, got none")
    if parts[0].dim() != dims:
        raise shape_error(name, shape, [len(parts), *parts[0].shape])
    for index, part in enumerate(parts):
        if part.shape != parts[0].shape:
            raise shape_error(f"{name}[{index}]", f"{list(parts[0].shape)}, like expert 0", part.shape)
        if part.dtype != parts[0].dtype:
            raise TypeError(f"{name}[{index}]: expected {listed([parts[0].dtype])}, like expert 0, got {part.dtype}")
    return parts


def _with_contiguous_rows(matrix: torch.Tensor) -> torch.Tensor:
    matrix = matrix.cpu().resolve_neg()
    if matrix.stride(1) == 1:
        return matrix
    return torch.empty(matrix.shape, dtype=matrix.dtype, device="cpu").copy_(matrix)
