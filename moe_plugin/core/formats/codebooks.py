"""The tables that codecs look values up in.

A codebook is 16 or more bytes of values, raised so that the lowest is zero, and then the grid, if there is one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gguf import quants

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


def of_values(values: Sequence[float]) -> bytes:
    """Return the codebook of a table of values."""
    return bytes(int(value - min(values)) for value in values)


def e2m1() -> bytes:
    """Return the codebook of the E2M1 values, doubled so that they are integers."""
    return of_values([2 * value for value in E2M1])


def iq4() -> bytes:
    return of_values(quants.IQ4_NL.kvalues)


def of_grid(kind: Any, code_bits: int = 4) -> bytes:
    """Return the codebook of one of the gguf package's grid types, as csrc/formats/gguf/grid_points.h describes it.

    The sign is a code's top bit, so with three bits the values repeat.
    """
    kind.init_grid()
    levels = np.resize(kind.grid_map, 1 << (code_bits - 1))
    if hasattr(kind, "delta"):
        values = [*(levels / kind.delta + 1), *(levels / kind.delta - 1)]
    else:
        values = [*levels, *-levels]
    indices = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)).astype(np.uint8)
    entries = indices if indices.shape[1] == 4 else indices[:, :4] | indices[:, 4:] << 4
    halves = indices.reshape(len(indices), 2, -1)
    planes = (halves << np.arange(0, 8, 8 // halves.shape[2])).sum(axis=2).astype(np.uint8).T
    return of_values(values * (16 // len(values))) + entries.tobytes() + planes.tobytes()
