"""Tells the native thread pool which cores it has."""

import ctypes
import functools
from collections.abc import Sequence

from moe_plugin.machine.cores import Cores, process_cores
from moe_plugin.native import libraries


def _array(values: Sequence[int]) -> ctypes.Array[ctypes.c_int32]:
    return (ctypes.c_int32 * len(values))(*values)


@functools.lru_cache(maxsize=1)
def _on_cores(cores: Cores) -> ctypes.CDLL:
    core_of = {cpu: index for index, cpus in enumerate(cores.cores) for cpu in cpus}
    table = [core_of.get(cpu, -1) for cpu in range(max(core_of) + 1)]
    nodes = cores.nodes or [-1] * len(cores.cores)
    runtime = libraries.runtime()
    runtime.moe_set_cores(_array(table), len(table), _array(nodes), len(nodes))
    return runtime


def runtime() -> ctypes.CDLL:
    """The runtime library, ready to run jobs."""
    return _on_cores(process_cores())
