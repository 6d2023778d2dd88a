"""Describes the machine, and compiles all that the other parts need."""

import platform
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from check_gpu.findings import Figure, Finding, Problem
from check_gpu.sizes import Sizes
from moe_plugin.backends.cuda import pinning
from moe_plugin.backends.cuda.backend import CudaBackend
from moe_plugin.backends.cuda.compiling import toolkit
from moe_plugin.backends.native import libraries
from moe_plugin.core.formats import FORMATS
from moe_plugin.host import cores, memory, tiers
from moe_plugin.jit import cache, toolchain
from moe_plugin.util.errors import BuildError
from moe_plugin.util.log import format_bytes


def run(gpu: CudaBackend, sizes: Sizes) -> Iterator[Finding]:
    tier, own, driver = tiers.candidate_tiers()[0], cores.process_cores(), toolkit.driver_release()
    yield Figure("GPU", f"{gpu.name}, {gpu.label}, {format_bytes(gpu.free_bytes())} free")
    yield Figure("driver", f"CUDA {driver[0]}.{driver[1]}" if driver else "unknown")
    yield Figure(
        "CPU", f"{tiers.cpu_name()}, {tier.name}, {own.threads} threads, {len(set(own.nodes)) or 1} NUMA nodes"
    )
    yield Figure("RAM", f"{format_bytes(memory.available_bytes())} available of {format_bytes(pinning.ram_bytes())}")
    yield Figure(
        "software", f"Linux {platform.release()}, Python {platform.python_version()}, torch {torch.__version__}"
    )
    yield Figure("compilers", f"{toolchain.compiler_version()}; {toolkit.find_toolkit(gpu.compute_capability)}")

    codecs, start = [codec for name in sizes.formats for codec in FORMATS[name].codecs], time.perf_counter()
    runtime, *for_cpu = libraries.needed_for(tier, codecs)
    # One call builds eight at a time, and would finish the runtime before it began the codecs.
    groups = [[runtime], for_cpu, gpu.libraries(codecs)]
    with ThreadPoolExecutor(len(groups)) as executor:
        for built in [executor.submit(cache.provide, group) for group in groups]:
            try:
                built.result()
            except BuildError as error:
                yield Problem(str(error))
    yield Figure(f"compiling {sum(map(len, groups))} libraries", time.perf_counter() - start, "s")
