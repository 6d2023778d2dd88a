"""Where each byte of a packed expert lies: its gate, up and down matrices follow one another in a slot."""

from dataclasses import dataclass
from fractions import Fraction

from moe_plugin.storage.matrix import MatrixLayout, PackedRows, bounds_of
from moe_plugin.util.rounding import round_up

PAGE_BYTES = 4096  # the unit of direct I/O


@dataclass(frozen=True)
class SliceLayout:
    """One NUMA node's rows of each of an expert's matrices."""

    parts: tuple[PackedRows, ...]  # gate, up and down
    expert_bytes: int


@dataclass(frozen=True)
class ExpertLayout:
    """The layouts of an expert's matrices. Ungated experts have no gate."""

    gate: MatrixLayout | None
    up: MatrixLayout
    down: MatrixLayout

    @property
    def projections(self) -> tuple[MatrixLayout | None, ...]:
        return self.gate, self.up, self.down

    def slices(self, shares: list[int]) -> list[SliceLayout]:
        """Cut the expert in these proportions. A single share gives the whole."""
        return [self._slice(start, end) for start, end in bounds_of(shares)]

    def slot_bytes(self, shares: list[int]) -> list[int]:
        """Return the size of each slice in a slot that is filled from disk."""
        return [round_up(piece.expert_bytes, PAGE_BYTES) for piece in self.slices(shares)]

    @property
    def record_bytes(self) -> int:
        """The size of an expert on disk."""
        return self.slot_bytes([1])[0]

    def moves(self, shares: list[int]) -> list[tuple[int, int, int, int]]:
        """Return the copies that cut a whole expert into slices, each as its source, target, length and slice."""
        (whole,) = self.slices([1])
        return [
            (*run, index)
            for index, piece in enumerate(self.slices(shares))
            for part, whole_part in zip(piece.parts, whole.parts, strict=True)
            for run in part.runs_from(whole_part)
        ]

    def _slice(self, start: Fraction, end: Fraction) -> SliceLayout:
        parts = []
        offset = 0
        for matrix in self.projections:
            if matrix is None:
                parts.append(PackedRows())
            else:
                parts.append(matrix.rows_between(start, end, offset))
                offset = parts[-1].end
        return SliceLayout(tuple(parts), offset)
