"""Frees native objects. That waits for the GPU, which would ruin a capture, and garbage is collected at any time."""

import contextlib
import os
import weakref
from collections import deque
from collections.abc import Callable

from moe_plugin.backends.cuda.device import CudaDevice

_postponed: deque[tuple[Callable[[], None], object]] = deque()


def free_with(owner: object, gpu: CudaDevice, free: Callable[[], None], needs: object = None) -> None:
    """`needs` is kept alive until then."""
    weakref.finalize(owner, _release, gpu, os.getpid(), free, needs).atexit = False


def _release(gpu: CudaDevice, process: int, free: Callable[[], None], needs: object) -> None:
    _postponed.append((free, needs))
    if os.getpid() != process or gpu.is_capturing():  # a forked child has neither the threads nor the context
        return
    with contextlib.suppress(IndexError):  # another thread may take the last
        while True:
            free, needs = _postponed.popleft()
            free()
