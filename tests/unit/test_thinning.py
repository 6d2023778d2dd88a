"""What is left of the tests' products without --exhaustive."""

import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_plugin.host.tiers import TIERS
from support.selection import shares
from support.selection.covering import covering, covering_items


def pairs_in(rows):
    return {(a, b, row[a], row[b]) for row in rows for a, b in itertools.combinations(range(len(row)), 2)}


@given(sizes=st.lists(st.integers(1, 4), min_size=2, max_size=4), step=st.integers(1, 3))
def test_every_pair_is_covered_even_where_some_products_are_missing(sizes, step):
    rows = list(itertools.product(*map(range, sizes)))[::step]
    assert pairs_in([rows[index] for index in covering(rows)]) == pairs_in(rows)


def test_spare_rows_go_to_each_value_in_turn():
    rows = list(itertools.product(range(6), "ab"))
    assert [rows[index] for index in covering(rows, 1)] == list(zip(range(6), "ababab", strict=True))


def made_up_items(*parametrizations):
    marks = [pytest.mark.parametrize(names, []).mark for names in parametrizations]

    class Item:
        def __init__(self, values):
            self.nodeid, self.iter_markers = f"test[{values}]", lambda _: marks
            self.callspec = SimpleNamespace(params=dict(zip("abc", values, strict=True)))

    return list(map(Item, itertools.product(range(2), repeat=3)))


def test_products_are_thinned_and_the_lines_of_a_table_are_not():
    assert len(set(covering_items(made_up_items("a", "b")))) == 4
    assert len(set(covering_items(made_up_items("a", "b"), size=1))) == 2
    for table in (("a", "b", "c"), "a, b"):
        assert list(covering_items(items := made_up_items(table))) == items


def test_each_share_has_every_kind_of_codec_and_the_slower_tiers_together_have_every_common_one():
    taken = [shares.share(turn) for turn in range(len(TIERS) - 1)]
    assert all({codec.header for codec in share} == set(shares.KINDS) for share in taken)
    assert set().union(*taken) == set(shares.COMMON)
