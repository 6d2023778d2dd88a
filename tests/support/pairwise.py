"""Covers a test's parameters in pairs: each value meets each value of every other parameter, in few of the products."""

import itertools
from collections import defaultdict


def covering(rows):
    """The indices of some rows that together hold every pair of values that any row holds."""
    pairs = [set(itertools.combinations(enumerate(row), 2)) for row in rows]
    unmet, chosen = set().union(*pairs), []
    while unmet:
        chosen.append(best := max(range(len(rows)), key=lambda index: len(pairs[index] & unmet)))
        unmet -= pairs[best]
    return sorted(chosen)


def _row(item):
    """Names that are parametrized together count as one, so that every line of a table still runs."""
    values, row = dict(item.callspec.params) if hasattr(item, "callspec") else {}, []
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0].replace(",", " ").split() if isinstance(mark.args[0], str) else mark.args[0]
        row.append(tuple(id(values.pop(name)) for name in names))  # by identity, since not all can be hashed
    return (*row, *map(id, values.values()))


def in_pairs(items):
    """Those of pytest's items that cover each test, in their order."""
    by_test, chosen = defaultdict(list), set()
    for item in items:
        by_test[item.nodeid.partition("[")[0]].append(item)
    for own in by_test.values():
        rows = list(map(_row, own))
        chosen.update(own if len(rows[0]) <= 2 else (own[index] for index in covering(rows)))
    return [item for item in items if item in chosen]
