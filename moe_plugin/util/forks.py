"""Keeps native objects and locks safe across a fork. A child has its parent's objects, but none of its threads."""

import os
import threading
import weakref
from collections.abc import Callable

_inherited: list[object] = []


def free_with(owner: object, free: Callable[..., object], *arguments: object) -> None:
    """Call `free` once the owner is gone, but only in this process: a child would wait for threads that it lacks."""
    weakref.finalize(owner, _free, os.getpid(), free, arguments).atexit = False


def _free(process: int, free: Callable[..., object], arguments: tuple[object, ...]) -> None:
    if os.getpid() == process:
        free(*arguments)
    else:
        _inherited.append(arguments)  # since the native object still points to them


def lock_across_forks() -> "threading.RLock":
    """Return a lock that a fork waits for, so that no child finds it held or its work half done."""
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
