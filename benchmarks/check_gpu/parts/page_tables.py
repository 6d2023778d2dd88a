"""Pins blank experts, to see whether the plugin's allowance for page tables holds on this GPU."""

import time
from collections.abc import Iterator

from check_gpu import workloads
from check_gpu.findings import Figure, Finding, Problem
from check_gpu.sizes import Sizes
from moe_plugin import samples
from moe_plugin.cpu.selection import choose_tier
from moe_plugin.cuda import pinning, workspace
from moe_plugin.cuda.gpu import Gpu
from moe_plugin.cuda.layer import CudaLayer
from moe_plugin.device.interface import Target
from moe_plugin.device.preparation import build_layer, expert_bytes
from moe_plugin.log import format_bytes
from moe_plugin.machine import cores, memory


def run(gpu: Gpu, sizes: Sizes) -> Iterator[Finding]:
    workspace.expect_batches_of(16)
    pinning.set_budget("0")
    like = workloads.int4_layer(sizes.shape)
    target = Target(gpu, choose_tier(like, "fast", None), "fast", cores.default_threads())
    experts = max(min(sizes.pinned_bytes, memory.available_bytes() // 4) // expert_bytes(like, target), 1)
    layer = build_layer(samples.blank_layer(like, experts), target, [])
    assert isinstance(layer, CudaLayer)
    before, start = gpu.free_bytes(), time.perf_counter()
    if not layer.pin():
        yield Problem(f"the system would not pin {format_bytes(layer.host_bytes)}. End other programs that pin memory.")
        return
    seconds, gib = time.perf_counter() - start, layer.host_bytes / 2**30
    yield Figure("pinned", gib, "GiB")
    yield Figure("at", gib / seconds, "GiB/s")
    allowed = pinning.page_table_bytes(2**30) / 2**20
    yield Figure("VRAM taken", (before - gpu.free_bytes()) / 2**20 / gib, "MiB a GiB", at_most=allowed)
