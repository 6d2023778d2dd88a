"""The timings that decide on streaming."""

import math
from collections.abc import Callable

from moe_plugin.util.timing import seconds_per_call

_TIMED_BYTES, _MAX_TIMED_EXPERTS = 128 << 20, 16


def timed_experts(expert_bytes: int, available: int) -> int:
    return min(max(_TIMED_BYTES // expert_bytes, 1), _MAX_TIMED_EXPERTS, available)


def least_seconds(work: Callable[[], object]) -> float:
    return min(seconds_per_call(work) for _ in range(4))


def break_even(copy_seconds: float, route_seconds: float) -> float:
    """The routes that the CPU runs while an expert is copied. Rounded, so that a start mostly chooses as the last."""
    return 2.0 ** round(math.log2(copy_seconds / route_seconds))
