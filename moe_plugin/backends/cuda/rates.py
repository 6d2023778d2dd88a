"""The timings that decide on streaming."""

import math
from collections.abc import Callable

from moe_plugin.util.timing import seconds_per_call

_TIMED_BYTES = 128 << 20
_MAX_TIMED_EXPERTS = 16


def timed_experts(expert_bytes: int, available: int) -> int:
    """Return how many of the available experts a timing should use."""
    return min(max(_TIMED_BYTES // expert_bytes, 1), _MAX_TIMED_EXPERTS, available)


def least_seconds(work: Callable[[], object]) -> float:
    """Return the shortest time of several runs."""
    return min(seconds_per_call(work) for _ in range(4))


def break_even(copy_seconds: float, route_seconds: float) -> float:
    """Return the number of routes that the CPU runs while one expert is copied.

    It is rounded to a power of two, so that a server mostly makes the same choices from one start to the next.
    """
    return 2.0 ** round(math.log2(copy_seconds / route_seconds))
