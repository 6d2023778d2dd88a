"""Opens compiled libraries, each once in a process."""

import ctypes
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from moe_plugin.jit import c_api, cache, toolchain
from moe_plugin.jit.cache import Library
from moe_plugin.util import forks
from moe_plugin.util.errors import BuildError

_loaded: dict[Library, ctypes.CDLL] = {}
_loading = forks.lock_across_forks()


def load(libraries: Sequence[Library]) -> None:
    """Open the libraries. All that the cache lacks are compiled at once, which uses every core."""
    with _loading:
        missing = [library for library in dict.fromkeys(libraries) if library not in _loaded]
        if not missing:
            return
        toolchain.check_torch()
        for library, path in zip(missing, cache.provide(missing), strict=True):
            _loaded[library] = _open(path)
            library.on_load()


def _open(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        cache.require_execution()
        if re.search("failed to map segment|cannot allocate memory", str(error), re.IGNORECASE):
            raise cache.lack_of_memory(f"load {path}") from error
        raise BuildError(
            f"cannot load {path} ({error}). Delete it, or set {cache.CACHE_VARIABLE} to a folder that allows execution."
        ) from error


def api(library: Library) -> Any:
    """Return the functions, structures and constants of a back end's runtime."""
    with _loading:
        load([library])
        return _bound(_loaded[library])


_bound = functools.cache(c_api.bind)


def kernel_table(library: Library) -> int:
    """Return the address of a tier's or a codec's table of functions."""
    load([library])
    return ctypes.addressof(ctypes.c_char.in_dll(_loaded[library], "moe_kernels"))
