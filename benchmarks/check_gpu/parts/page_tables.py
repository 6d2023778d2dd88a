"""Pins blank experts, to see whether the plugin's allowance for page tables holds on this GPU."""

import dataclasses
import time
from collections.abc import Iterator

from check_gpu import workloads
from check_gpu.findings import Figure, Finding, Problem
from check_gpu.sizes import Sizes
from moe_plugin.backends.base import Options, Split
from moe_plugin.backends.cpu.selection import configure
from moe_plugin.backends.cuda import pinning
from moe_plugin.backends.cuda.backend import CudaBackend
from moe_plugin.host import memory
from moe_plugin.util.log import format_bytes


def run(gpu: CudaBackend, sizes: Sizes) -> Iterator[Finding]:
    config = configure(workloads.int4_layer(sizes.shape), Options(batch_tokens=16, pin="0"))
    experts = max(min(sizes.pinned_bytes, memory.available_bytes() // 4) // config.expert_bytes, 1)
    blank = (config := dataclasses.replace(config, experts=experts)).allocate(range(experts))
    for bank in blank.banks:
        bank.commit()
    layer = gpu.prepare(config, Split.FIXED).build(blank, blank, [])
    before, start = gpu.free_bytes(), time.perf_counter()
    if not layer.pin():
        yield Problem(f"the system would not pin {format_bytes(layer.host_bytes)}. End other programs that pin memory.")
        return
    seconds, gib = time.perf_counter() - start, layer.host_bytes / 2**30
    yield Figure("pinned", gib, "GiB")
    yield Figure("at", gib / seconds, "GiB/s")
    allowed = pinning.page_table_bytes(2**30) / 2**20
    yield Figure("VRAM taken", (before - gpu.free_bytes()) / 2**20 / gib, "MiB a GiB", at_most=allowed)
