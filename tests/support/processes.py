"""Runs a function in a fresh process, forked from one that has done the imports, which are most of a start."""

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


def workers():
    """This process's pool."""
    return [task for task in Path("/proc/self/task").iterdir() if (task / "comm").read_text() == "moe-plugin\n"]
