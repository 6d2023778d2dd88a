"""Covers a test's parameters in pairs: each value meets each value of every other parameter, in few of the products."""

import itertools
from collections import Counter, defaultdict


def covering(rows, size=2):
    """The indices of some rows that together hold every pair, or group of that size, that any row holds."""
    return min((_greedy(rows, size, spreads) for spreads in (True, False)), key=len)


def _greedy(rows, size, spreads):
    groups = [set(itertools.combinations(enumerate(row), size)) for row in rows]
    unmet, chosen, uses = set().union(*groups), [], Counter()

    def worth(index):
        """Of rows that add as much, that with the rarest values, or the first value would fill every gap."""
        return len(groups[index] & unmet), -spreads * sum(uses[value] for value in enumerate(rows[index]))

    while unmet:
        chosen.append(best := max(range(len(rows)), key=worth))
        unmet.difference_update(groups[best])
        uses.update(enumerate(rows[best]))
    return sorted(chosen)


def _row(item):
    """Names that are parametrized together count as one, so that every line of a table still runs."""
    values, row = dict(item.callspec.params) if hasattr(item, "callspec") else {}, []
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0].replace(",", " ").split() if isinstance(mark.args[0], str) else mark.args[0]
        row.append(tuple(id(values.pop(name)) for name in names))  # by identity, since not all can be hashed
    return (*row, *map(id, values.values()))


def covering_items(items, size=2):
    """Enough of pytest's items to cover each test."""
    by_test = defaultdict(list)
    for item in items:
        by_test[item.nodeid.partition("[")[0]].append(item)
    for own in by_test.values():
        rows = list(map(_row, own))
        yield from own if len(rows[0]) <= size else (own[index] for index in covering(rows, size))
