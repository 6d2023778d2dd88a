"""Divides the RAM for stored experts into slots: each layer's own, and a ring for those that only pass through."""

from collections.abc import Sequence
from dataclasses import dataclass

from moe_plugin.util.budget import spread

_RING_SHARE = 1 / 20
_LEAST_RING_SLOTS = 2
MOST_BYTES_OF_ROWS = 2 << 30  # that the runtime keeps for a batch; a plan needs it before anything is compiled
_RESERVE_SHARE = 1 / 16
_LEAST_RESERVE_BYTES = 512 << 20


@dataclass(frozen=True)
class Demand:
    """What one layer asks of RAM. All but `slot_bytes` count experts."""

    slot_bytes: int
    for_a_token: int  # those that one token uses
    on_cpu: int  # those that no GPU holds
    most: int  # with the GPU's too, if they can come back
    is_even: bool = False  # it has no hot experts, as when tokens are routed by their hash


@dataclass(frozen=True)
class Slots:
    """How many slots each layer has, and how many the ring has."""

    by_layer: Sequence[int]
    ring: int = 0


def least_bytes(demands: Sequence[Demand]) -> int:
    """Return the smallest budget, which holds the experts of one token. With less, every route would miss."""
    for_a_token = sum(min(demand.for_a_token, demand.on_cpu) * demand.slot_bytes for demand in demands)
    sizes = [demand.slot_bytes for demand in demands]
    fewest_slots = sum(sizes) + _LEAST_RING_SLOTS * max(sizes)  # one for each layer, and the ring
    return min(max(for_a_token, fewest_slots), most_bytes(demands))


def most_bytes(demands: Sequence[Demand]) -> int:
    """Return the largest budget that is of any use, with which no expert is ever absent."""
    return sum(demand.most * demand.slot_bytes for demand in demands)


def divide(budget: int, demands: Sequence[Demand]) -> Slots:
    """Return the slots that a budget pays for. It must be at least `least_bytes`."""
    if budget >= most_bytes(demands):
        return Slots([demand.most for demand in demands])
    sizes = [demand.slot_bytes for demand in demands]
    counts = [1] * len(demands)
    absent = (1 - budget / most_bytes(demands)) * max(demand.most for demand in demands)
    ring_bytes = min(budget * _RING_SHARE, budget - sum(sizes))
    ring = max(int(min(ring_bytes / max(sizes), absent)), _LEAST_RING_SLOTS)
    left = budget - ring * max(sizes) - sum(sizes)

    rounds = [[demand.on_cpu for demand in demands], [demand.most for demand in demands]]
    # Fill hash-routed layers first, if that takes at most half of what is left: they have no hot experts, so their
    # last slot saves as many misses as their first.
    even = [demand.on_cpu if demand.is_even else 0 for demand in demands]
    if 2 * _bytes_of(even, sizes) <= left:
        rounds.insert(0, even)
    for limits in rounds:
        more = spread(left, sizes, [limit - count for limit, count in zip(limits, counts, strict=True)])
        left -= _bytes_of(more, sizes)
        counts = [count + added for count, added in zip(counts, more, strict=True)]
    return Slots(counts, ring)


def _bytes_of(counts: Sequence[int], sizes: Sequence[int]) -> int:
    return sum(count * size for count, size in zip(counts, sizes, strict=True))


def scratch_bytes(routes: int, width: int, intermediate: int, is_precise: bool = False) -> int:
    """Return the bytes that a batch keeps while absent experts are read: each route's hidden row and its output."""
    bytes_per_value = 8 if is_precise else 4
    rows = bytes_per_value * width * routes
    return int(min(rows, MOST_BYTES_OF_ROWS) * (1 + intermediate / width))


def reserve_bytes(available: int) -> int:
    """Return the bytes that `auto` leaves free. Swapping is many times slower than missing more often."""
    return max(int(available * _RESERVE_SHARE), _LEAST_RESERVE_BYTES)
