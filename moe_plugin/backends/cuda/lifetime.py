"""Frees native objects when their owners are collected, but never during the capture of a graph.

Freeing waits for the GPU, which would ruin a capture, and garbage may be collected at any time.
"""

import contextlib
from collections import deque
from collections.abc import Callable

from moe_plugin.backends.cuda.device import CudaDevice
from moe_plugin.util import forks

_postponed: deque[tuple[Callable[[], None], object]] = deque()


def free_with(owner: object, gpu: CudaDevice, free: Callable[[], None], needs: object = None) -> None:
    """Call `free` once the owner is gone. `needs` is kept alive until then."""
    forks.free_with(owner, _release, gpu, free, needs)


def _release(gpu: CudaDevice, free: Callable[[], None], needs: object) -> None:
    """Free this object and any that were postponed, or postpone it too if a graph is being captured."""
    _postponed.append((free, needs))
    if gpu.is_capturing():
        return
    with contextlib.suppress(IndexError):  # another thread may take the last
        while True:
            free, needs = _postponed.popleft()
            free()
