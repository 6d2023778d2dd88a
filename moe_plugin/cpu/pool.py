"""Tells the native thread pool which cores it has."""

import ctypes
import functools

from moe_plugin.machine.cores import Cores, process_cores
from moe_plugin.native import libraries


@functools.lru_cache(maxsize=1)
def _on_cores(cores: Cores) -> ctypes.CDLL:
    core_of = {cpu: index for index, cpus in enumerate(cores.cores) for cpu in cpus}
    table = [core_of.get(cpu, -1) for cpu in range(max(core_of) + 1)]
    runtime = libraries.runtime()
    runtime.moe_set_cores((ctypes.c_int32 * len(table))(*table), len(table))
    return runtime


def runtime() -> ctypes.CDLL:
    """The runtime library, ready to run jobs."""
    return _on_cores(process_cores())
