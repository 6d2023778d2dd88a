"""Tells the native thread pool which cores it has."""

import ctypes
import functools
from collections.abc import Sequence

from moe_plugin.machine.cores import Cores, process_cores
from moe_plugin.native import libraries

# Longer than a GPU's attention, and than most gaps between steps. After a longer pause, waking up adds little.
AWAKE_MICROSECONDS = 5000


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


def awake_microseconds(threads: int) -> int:
    """How long threads wait for a GPU's next layer before they sleep."""
    cores = process_cores()
    # Waiting spends a cgroup's quota. With none left for the engine's own thread, the whole process would be frozen.
    return 0 if cores.quota < min(threads + 1, len(cores.cores)) else AWAKE_MICROSECONDS


def runtime() -> ctypes.CDLL:
    """The runtime library, ready to run jobs."""
    return _on_cores(process_cores())
