"""Divides the RAM for stored experts into slots: each layer's own, and a ring for those that only pass through."""

from collections.abc import Sequence
from dataclasses import dataclass

from moe_plugin.util.budget import spread

_RING_SHARE, _LEAST_RING_SLOTS = 1 / 20, 2
_MOST_BYTES_OF_ROWS = 2 << 30  # as in csrc/cpu/runtime/forward.cpp
_RESERVE_SHARE, _LEAST_RESERVE_BYTES = 1 / 16, 512 << 20


@dataclass(frozen=True)
class Demand:
    """What one layer asks of RAM, in experts."""

    slot_bytes: int
    for_a_token: int
    on_cpu: int  # those that no GPU holds
    most: int  # with the GPU's too, if they can come back
    is_even: bool = False  # it has no hot experts, as when tokens are routed by their hash


@dataclass(frozen=True)
class Slots:
    by_layer: Sequence[int]
    ring: int = 0


def least_bytes(demands: Sequence[Demand]) -> int:
    """The experts of one token. With less, every route would miss."""
    for_a_token = sum(min(each.for_a_token, each.on_cpu) * each.slot_bytes for each in demands)
    one_each = sum(each.slot_bytes for each in demands) + _LEAST_RING_SLOTS * max(each.slot_bytes for each in demands)
    return min(max(for_a_token, one_each), most_bytes(demands))


def most_bytes(demands: Sequence[Demand]) -> int:
    return sum(each.most * each.slot_bytes for each in demands)


def divide(budget: int, demands: Sequence[Demand]) -> Slots:
    """The budget is at least `least_bytes`."""
    if budget >= most_bytes(demands):
        return Slots([each.most for each in demands])
    sizes, counts = [each.slot_bytes for each in demands], [1] * len(demands)
    absent = (1 - budget / most_bytes(demands)) * max(each.most for each in demands)
    ring = max(int(min(min(budget * _RING_SHARE, budget - sum(sizes)) / max(sizes), absent)), _LEAST_RING_SLOTS)
    left = budget - ring * max(sizes) - sum(sizes)
    # A slot gains as much in an even layer as the next, and in any other less and less.
    even = [each.on_cpu * each.is_even for each in demands]
    keeps_even = 2 * sum(map(int.__mul__, even, sizes)) <= left
    for limits in (*[even] * keeps_even, [each.on_cpu for each in demands], [each.most for each in demands]):
        more = spread(left, sizes, [limit - count for limit, count in zip(limits, counts, strict=True)])
        left, counts = left - sum(map(int.__mul__, more, sizes)), list(map(int.__add__, counts, more))
    return Slots(counts, ring)


def scratch_bytes(routes: int, width: int, intermediate: int, is_precise: bool = False) -> int:
    """What a batch keeps for each of its routes while absent experts are read: the hidden row, and the output."""
    rows = 4 * width * routes * (1 + is_precise)
    return int(min(rows, _MOST_BYTES_OF_ROWS) * (1 + intermediate / width))


def reserve_bytes(available: int) -> int:
    """What `auto` leaves free. A machine that has to swap is many times slower than one that misses more often."""
    return max(int(available * _RESERVE_SHARE), _LEAST_RESERVE_BYTES)
