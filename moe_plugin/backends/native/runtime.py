"""The native runtime, with the process's one pool of threads, and the tables of kernels that it is handed."""

import functools
import weakref
from collections.abc import Callable
from ctypes import c_int32
from typing import Any

from moe_plugin.backends.base import Options
from moe_plugin.backends.native import libraries
from moe_plugin.core.formats import Codec
from moe_plugin.host import openmp
from moe_plugin.host.cores import Cores
from moe_plugin.host.tiers import Tier
from moe_plugin.jit import loading
from moe_plugin.jit.c_api import array

# Longer than a GPU's attention, and than most gaps between steps. After a longer pause, waking up adds little.
AWAKE_MICROSECONDS = 5000


@functools.lru_cache(maxsize=1)
def on_cores(cores: Cores) -> Any:
    """Return the runtime's API, once its pool has been told which cores it has."""
    core_of = {cpu: index for index, cpus in enumerate(cores.cores) for cpu in cpus}
    table = [core_of.get(cpu, -1) for cpu in range(max(core_of) + 1)]
    nodes = cores.nodes or [-1] * len(cores.cores)
    caches = cores.caches or [0] * len(cores.cores)
    api = loading.api(libraries.RUNTIME)
    api.moe_set_cores(
        array(c_int32, table), len(table), array(c_int32, nodes), array(c_int32, caches), len(cores.cores)
    )
    return api


def for_layer(options: Options) -> Any:
    """Return the runtime's API. Unless the user has fixed the number of threads, decoding may then use fewer."""
    api = on_cores(options.cores)
    if options.threads is None or options.threads_are_default:
        api.moe_tune_decoding(options.thread_count)
    return api


def destroy_with(owner: object, destroy: Callable[[int], None], handle: int, needs: object) -> None:
    """Destroy a native layer once its owner is gone. `needs` is kept alive until then."""
    weakref.finalize(owner, lambda _: destroy(handle), needs).atexit = False


def share_torchs_threads(cores: Cores) -> None:
    """Run the kernels on torch's own threads from now on, where they suit a job. It is for an engine on the CPU."""
    entry_points = openmp.entry_points()
    if entry_points:
        on_cores(cores).moe_share_threads(*entry_points)


def decoding_threads() -> int:
    """Return how many threads were chosen for the latest decoding batch, or 0 before the first."""
    threads = c_int32()
    loading.api(libraries.RUNTIME).moe_read_decoding_threads(threads)
    return threads.value


def tier_kernels(tier: Tier) -> int:
    return loading.kernel_table(libraries.tier_library(tier))


def codec_kernels(tier: Tier, codec: Codec | None) -> int | None:
    return loading.kernel_table(libraries.codec_library(tier, codec)) if codec else None


def awake_microseconds(options: Options) -> int:
    """Return how long threads wait for a GPU's next layer before they sleep."""
    if options.cores.stages > 1:  # the next stage needs the same cores
        return 0
    # Waiting spends a cgroup's quota. With none left for the engine's own thread, the whole process would be frozen.
    return 0 if options.cores.quota < min(options.thread_count + 1, len(options.cores.cores)) else AWAKE_MICROSECONDS
