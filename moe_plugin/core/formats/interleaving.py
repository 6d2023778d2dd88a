"""Undoes the interleaving of rows, from a table that says where each bit is stored."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from moe_plugin.core.formats.description import Format
from moe_plugin.host.cores import default_threads
from moe_plugin.util.rounding import ceil_div

NO_BIT = -1
_BYTES_AT_ONCE = 1 << 18  # so that the work stays in a cache
_MOST_THREADS = 6  # they take turns between numpy's operations


@dataclass(frozen=True, eq=False)
class Interleaving:
    """A type that stores a few rows together: their row scales if they have any, then their first blocks, and so on."""

    format: Format  # of the plain rows, which take as many bytes
    # [rows, bits of a block, 2]. A plain bit is the exclusive or of these two stored bits. The second is mostly NO_BIT.
    sources: np.ndarray

    @property
    def rows(self) -> int:
        return len(self.sources)

    @property
    def _block_bytes(self) -> int:
        return self.sources.shape[1] // 8

    @property
    def columns(self) -> int:
        """The columns of a block."""
        return self._block_bytes // self.format.unit_bytes * self.format.unit_columns

    def fits(self, rows: int, columns: int) -> bool:
        """Return whether a matrix of that shape can be stored in this way."""
        return rows % self.rows == 0 and columns % self.columns == 0

    def undo(self, stored: torch.Tensor) -> torch.Tensor:
        """Return the plain rows of a matrix of bytes, which must start and end with a whole group of rows."""
        groups = stored.numpy().reshape(-1, self.rows * stored.shape[1])
        plain = np.empty((len(groups), self.rows, stored.shape[1]), np.uint8)
        prefix = self.format.row_prefix_bytes
        plain[..., :prefix] = groups[:, : self.rows * prefix].reshape(len(groups), self.rows, prefix)
        block = np.dtype((np.void, self._block_bytes))
        count = max(_BYTES_AT_ONCE // groups.shape[1], 1)
        moves = self._moves

        def undo_from(first: int) -> None:
            part = groups[first : first + count, self.rows * prefix :]
            moved = moves.apply(np.ascontiguousarray(part).reshape(-1, self.rows * self._block_bytes))
            blocks = moved.view(block).reshape(len(part), -1, self.rows)
            plain[first : first + count, :, prefix:].view(block)[:] = blocks.swapaxes(1, 2)

        with ThreadPoolExecutor(min(default_threads(), _MOST_THREADS)) as pool:
            list(pool.map(undo_from, range(0, len(groups), count)))
        return torch.from_numpy(plain.reshape(stored.shape))

    @functools.cached_property
    def _moves(self) -> "_Moves":
        """The fewest moves, of those for each place at which a plain block can start within a word."""
        return min((_Moves(self.sources, lead) for lead in range(4)), key=len)


class _Moves:
    """Moves the bits of many blocks at once. A move takes the bits of a stored word that go to one plain word together.

    Each plain block follows `lead` unused bytes, so that its large fields start at a word.
    """

    def __init__(self, sources: np.ndarray, lead: int) -> None:
        rows, bits, _ = sources.shape
        self._rows = rows
        self._used_bytes = slice(lead, lead + bits // 8)
        row_words = ceil_div(self._used_bytes.stop, 4)
        row, bit, term = np.nonzero(sources != NO_BIT)
        to_word, to_bit = np.divmod(32 * row_words * row + 8 * lead + bit, 32)
        from_word, from_bit = np.divmod(sources[row, bit, term], 32)
        moves, move_of_bit = np.unique(np.c_[to_word, from_word, to_bit - from_bit], axis=0, return_inverse=True)
        masks = np.zeros(len(moves), np.uint32)
        np.add.at(masks, move_of_bit.flatten(), (1 << to_bit).astype(np.uint32))

        # Each round makes one move for every word that has any left. The words with the most moves come first.
        targets = moves[:, 0]
        counts = np.bincount(targets, minlength=rows * row_words)
        self._places = np.argsort(np.argsort(-counts, kind="stable"))
        rounds = np.arange(len(moves)) - np.searchsorted(targets, targets)
        order = np.lexsort((self._places[targets], rounds))
        self._round_sizes = np.bincount(rounds).tolist()
        self._from_words = moves[order, 1]
        self._lefts = np.maximum(moves[order, 2:], 0).astype(np.uint32)
        self._rights = np.maximum(-moves[order, 2:], 0).astype(np.uint32)
        self._masks = masks[order, None]

    def __len__(self) -> int:
        return len(self._masks)

    def apply(self, stored: np.ndarray) -> np.ndarray:
        """Return `[blocks, rows, bytes]` of plain blocks, for `[blocks, bytes]` of interleaved ones."""
        terms = np.ascontiguousarray(stored.view(np.uint32).T)[self._from_words]
        terms <<= self._lefts
        terms >>= self._rights
        terms &= self._masks
        first, *others = self._round_sizes
        done = first
        for size in others:
            terms[:size] ^= terms[done : done + size]
            done += size
        words = np.ascontiguousarray(terms[self._places].T)
        return words.view(np.uint8).reshape(len(stored), self._rows, -1)[..., self._used_bytes]
