"""A packed matrix: where its bytes lie, and the memory that holds them.

A matrix is its tiles of 16 rows, its fp32 bias if it has one, and an fp32 multiplier. Its layout depends only on its
format and shape, so every back end reads the same bytes. On a NUMA machine its rows are cut into a slice for each node,
and each slice is laid out in the same way. `csrc/common/packed_matrix.h` has the native side.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, Self

from moe_plugin.core.formats import STEP_COLUMNS, TILE_ROWS
from moe_plugin.core.weight import Encoding
from moe_plugin.storage.pages import Pages
from moe_plugin.util.rounding import ceil_div, round_up

SLICE_ROWS = STEP_COLUMNS  # slices are cut at multiples of this, since their rows become the next matrix's columns
_ALIGNMENT = 64
_FLOAT_BYTES = 4


class ByteRun(NamedTuple):
    """Bytes to copy from a whole matrix to one of its slices."""

    source: int
    target: int
    length: int


class PackedRows(NamedTuple):
    """Where a range of a matrix's rows lies. Offsets count from the start of a slot."""

    first_row: int = 0
    rows: int = 0
    has_bias: bool = False
    tile_bytes: int = 0
    tiles_offset: int = 0
    bias_offset: int = 0
    multiplier_offset: int = 0

    @property
    def end(self) -> int:
        """The offset at which another matrix may follow."""
        return round_up(self.multiplier_offset + _FLOAT_BYTES, _ALIGNMENT)

    def runs_from(self, whole: "PackedRows") -> list[ByteRun]:
        """Return the copies that fill these rows from the whole matrix."""
        tiles = whole.tiles_offset + self.first_row // TILE_ROWS * self.tile_bytes
        bias = whole.bias_offset + self.first_row * _FLOAT_BYTES
        runs = [
            ByteRun(tiles, self.tiles_offset, self.bias_offset - self.tiles_offset),
            ByteRun(bias, self.bias_offset, self.multiplier_offset - self.bias_offset),
            ByteRun(whole.multiplier_offset, self.multiplier_offset, _FLOAT_BYTES if whole.rows else 0),
        ]
        return [run for run in runs if run.length]


@dataclass(frozen=True)
class MatrixLayout:
    """The format and the shape of a packed matrix."""

    encoding: Encoding
    rows: int
    columns: int
    tile_bytes: int

    def rows_between(self, start: Fraction, end: Fraction, offset: int) -> PackedRows:
        """Lay out the rows from one fraction of the matrix to another, beginning at `offset`."""
        first_row = self._row_at(start)
        rows = self._row_at(end) - first_row
        padded_rows = round_up(rows, TILE_ROWS)
        has_bias = self.encoding.has_bias
        bias_offset = offset + padded_rows // TILE_ROWS * self.tile_bytes
        bias_bytes = padded_rows * _FLOAT_BYTES if has_bias else 0
        return PackedRows(first_row, rows, has_bias, self.tile_bytes, offset, bias_offset, bias_offset + bias_bytes)

    def _row_at(self, fraction: Fraction) -> int:
        """Return the row nearest to that fraction of the matrix at which a slice may start."""
        units = ceil_div(self.rows, SLICE_ROWS)
        return min(int(units * fraction + Fraction(1, 2)) * SLICE_ROWS, self.rows)


class MatrixSlice(NamedTuple):
    """One NUMA node's rows of a matrix. Each slot holds them for another matrix of the same layout."""

    bank: int  # the address of the first slot
    slot_bytes: int
    starts: object  # a native table of each slot's address, if a cache moves them about
    part: PackedRows


@dataclass(frozen=True)
class PackedMatrix:
    """A matrix with all its slices, and the memory in which each lies."""

    layout: MatrixLayout
    slices: tuple[MatrixSlice, ...]
    banks: tuple[Pages, ...]

    @classmethod
    def allocate(cls, layout: MatrixLayout, nodes: Mapping[int | None, int]) -> Self:
        """Return a matrix with one slot of zeros. `nodes` gives each NUMA node's share of it."""
        parts = [layout.rows_between(start, end, 0) for start, end in bounds_of(list(nodes.values()))]
        banks = [Pages(part.end, node) for part, node in zip(parts, nodes, strict=True)]
        slices = [MatrixSlice(bank.address, part.end, None, part) for bank, part in zip(banks, parts, strict=True)]
        return cls(layout, tuple(slices), tuple(banks))


def bounds_of(shares: list[int]) -> list[tuple[Fraction, Fraction]]:
    """Return the fractions of a whole at which each share starts and ends."""
    bounds = [Fraction(before, sum(shares)) for before in itertools.accumulate(shares, initial=0)]
    return list(itertools.pairwise(bounds))
