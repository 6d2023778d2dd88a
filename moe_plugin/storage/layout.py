"""Where each byte of a packed expert lies. It depends on formats and shapes alone, so every back end reads the same.

An expert is its gate, up and down projections in turn. Each is its tiles of 16 rows, its fp32 bias if it has one, and
an fp32 multiplier. A slice is a range of the tiles of every projection, laid out in the same way.
"""

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from moe_plugin.core.formats import TILE_ROWS
from moe_plugin.core.weight import Encoding

SLICE_ROWS = 32  # slices are cut at multiples of this, which is a whole number of every codec's steps
PAGE_BYTES = 4096  # the unit of direct I/O
_ALIGNMENT, _FLOAT_BYTES = 64, 4


@dataclass(frozen=True)
class ProjectionLayout:
    encoding: Encoding
    rows: int
    columns: int
    tile_bytes: int

    def rows_before(self, share: Fraction) -> int:
        """The row at which a slice starts if that share of the expert comes before it."""
        return min(int(-(-self.rows // SLICE_ROWS) * share + Fraction(1, 2)) * SLICE_ROWS, self.rows)


class PackedRows(NamedTuple):
    """A slice's rows of one projection. Offsets count from the start of an expert's bytes in that slice."""

    first_row: int = 0
    rows: int = 0
    has_bias: bool = False
    tile_bytes: int = 0
    tiles_offset: int = 0
    bias_offset: int = 0
    multiplier_offset: int = 0


@dataclass(frozen=True)
class SliceLayout:
    parts: tuple[PackedRows, ...]  # gate, up and down
    expert_bytes: int


@dataclass(frozen=True)
class ExpertLayout:
    gate: ProjectionLayout | None
    up: ProjectionLayout
    down: ProjectionLayout

    @property
    def projections(self) -> tuple[ProjectionLayout | None, ...]:
        return self.gate, self.up, self.down

    def slices(self, shares: list[int]) -> list[SliceLayout]:
        """Cuts the expert in these proportions. A single share gives the whole."""
        bounds = [Fraction(sum(shares[:index]), sum(shares)) for index in range(len(shares) + 1)]
        return list(map(self._slice, bounds, bounds[1:]))

    def slot_bytes(self, shares: list[int]) -> list[int]:
        """The size of each slice in a slot that is filled from disk."""
        return [-(-each.expert_bytes // PAGE_BYTES) * PAGE_BYTES for each in self.slices(shares)]

    @property
    def record_bytes(self) -> int:
        """The size of an expert on disk."""
        return self.slot_bytes([1])[0]

    def moves(self, shares: list[int]) -> list[tuple[int, int, int, int]]:
        """How to cut a whole expert into slices: runs of bytes, each as its source, target, length and slice."""
        moves = []
        for index, each in enumerate(self.slices(shares)):
            for whole, part in zip(self.slices([1])[0].parts, each.parts, strict=True):
                tiles = whole.tiles_offset + part.first_row // TILE_ROWS * part.tile_bytes
                bias = whole.bias_offset + part.first_row * _FLOAT_BYTES
                moves += [
                    (tiles, part.tiles_offset, part.bias_offset - part.tiles_offset, index),
                    (bias, part.bias_offset, part.multiplier_offset - part.bias_offset, index),
                    (whole.multiplier_offset, part.multiplier_offset, _FLOAT_BYTES * bool(whole.rows), index),
                ]
        return [move for move in moves if move[2]]

    def _slice(self, start: Fraction, end: Fraction) -> SliceLayout:
        parts, offset = [], 0
        for projection in self.projections:
            if projection is None:
                parts.append(PackedRows())
                continue
            first, has_bias = projection.rows_before(start), projection.encoding.has_bias
            rows = projection.rows_before(end) - first
            tiles = -(-rows // TILE_ROWS)
            bias = offset + tiles * projection.tile_bytes
            multiplier = bias + has_bias * tiles * TILE_ROWS * _FLOAT_BYTES
            parts.append(PackedRows(first, rows, has_bias, projection.tile_bytes, offset, bias, multiplier))
            offset = -(-(multiplier + _FLOAT_BYTES) // _ALIGNMENT) * _ALIGNMENT
        return SliceLayout(tuple(parts), offset)
