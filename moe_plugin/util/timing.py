"""Times a piece of work by the wall clock."""

import time
from collections.abc import Callable


def seconds_per_call(work: Callable[[], object], duration: float = 0.0) -> float:
    """Return the mean seconds of a call of `work`. It is called once, and then again until `duration` has passed."""
    calls = 0
    start = time.perf_counter()
    while True:
        work()
        calls += 1
        elapsed = time.perf_counter() - start
        if elapsed >= duration:
            return elapsed / calls
