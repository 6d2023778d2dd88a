"""Runs a function in a fresh process, forked from one that has done the imports, which are most of a start."""

import contextlib
import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
preload = _context.set_forkserver_preload


class EngineError(RuntimeError):
    pass


def in_fresh_process(function, *arguments, **options):
    with ProcessPoolExecutor(1, _context) as executor:
        return executor.submit(_reporting_errors, function, *arguments, **options).result()


def _reporting_errors(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except Exception as error:
        traceback.print_exc()
        raise EngineError(f"{type(error).__name__}: {error}") from None


def threads_named(name):
    """The folders in /proc of this process's threads that have that name."""
    found = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # the thread has just ended
            if (task / "comm").read_text() == f"{name}\n":
                found.append(task)
    return found


def workers():
    """This process's pool."""
    return threads_named("moe-plugin")
