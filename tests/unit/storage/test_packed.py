"""The layout of packed experts, and their memory."""

import ctypes

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_plugin.core.formats import FORMATS
from moe_plugin.core.weight import Encoding
from moe_plugin.storage.layout import ExpertLayout
from moe_plugin.storage.matrix import SLICE_ROWS, MatrixLayout
from moe_plugin.storage.packed import PackedExperts
from moe_plugin.storage.pages import Pages

TILE_BYTES = 16 * 18


def layout(width, intermediate, has_bias=False, gated=True):
    encoding = Encoding(FORMATS["q4_0"], has_bias=has_bias)
    up = MatrixLayout(encoding, intermediate, width, TILE_BYTES)
    return ExpertLayout(up if gated else None, up, MatrixLayout(encoding, width, intermediate, TILE_BYTES))


@given(st.integers(1, 3000), st.integers(1, 3000), st.booleans(), st.lists(st.integers(1, 30), min_size=1, max_size=8))
def test_slices_are_consecutive_ranges_of_tiles_that_never_overlap(width, intermediate, has_bias, shares):
    slices = layout(width, intermediate, has_bias).slices(shares)
    for role, rows in enumerate((intermediate, intermediate, width)):
        parts = [each.parts[role] for each in slices]
        assert [part.first_row for part in parts] == [sum(part.rows for part in parts[:n]) for n in range(len(parts))]
        assert sum(part.rows for part in parts) == rows
        assert all(part.first_row % SLICE_ROWS == 0 for part in parts if part.rows)
        assert all(
            abs(part.rows - rows * share / sum(shares)) < 2 * SLICE_ROWS
            for part, share in zip(parts, shares, strict=True)
        )
    for each in slices:
        ends = [*(part.tiles_offset for part in each.parts[1:]), each.expert_bytes]
        for part, end in zip(each.parts, ends, strict=True):
            assert part.bias_offset - part.tiles_offset == -(-part.rows // 16) * TILE_BYTES and end % 64 == 0
            assert part.bias_offset + 4 * part.rows * has_bias <= part.multiplier_offset <= end - 4


def test_an_expert_is_found_through_its_slot():
    packed = PackedExperts(layout(64, 32, gated=False), [5, 2, 9], {None: 1})
    assert packed.slots_of([2, 3, 5, -1]) == [1, -1, 0, -1]
    (bank,) = packed.banks
    assert ctypes.string_at(bank.address, bank.size) == bytes(packed.nbytes) == bytes(3 * (640 + 1216))


def test_memory_that_the_system_refuses_is_an_error():
    with pytest.raises(MemoryError, match=r"the system refused .* MiB"):
        Pages(1 << 60)
