"""The plugin on the made-up card. Its Python and its C++ run as they are, over the hollow runtime.

Experts without a checkpoint get their address space, and are never packed.
"""

import contextlib
import dataclasses
import os
from pathlib import Path

from moe_plugin.cpu.layer import CpuLayer
from moe_plugin.cuda import libraries, pinning, preparation
from moe_plugin.cuda.gpu import Gpu
from moe_plugin.cuda.layer import CudaLayer
from moe_plugin.machine import memory
from moe_plugin.serving import frontend
from moe_plugin.serving.monitor import Monitor
from moe_plugin.serving.sources import DummySource


def install(card, runtime, ram_bytes, after_loading):
    """Returns a list that will hold the plugin's layers: the model's, and then a draft's."""
    layers = []
    stock_check, stock_pack, stock_run = preparation.check_kernels, CpuLayer._pack, CudaLayer.run
    stock_attach = Monitor.attach

    def check_kernels(gpu, recipe, target, has_host_share):
        """This compares numbers, so for once the kernels run."""
        runtime.synchronize()
        runtime.gpu.controls.is_hollow = False
        stock_check(runtime.gpu, recipe, dataclasses.replace(target, gpu=runtime.gpu), has_host_share)
        runtime.gpu.controls.is_hollow = True

    def pack(layer, definition, experts):
        if not is_dummy:
            stock_pack(layer, definition, experts)

    def finish(source, router):
        nonlocal is_dummy
        is_dummy = True
        source._deliver(source.preview())
        is_dummy = False

    def run(layer, *tensors):
        layer.has_run = True
        card.events["layers captured" if card.is_capturing else "layers run outside graphs"] += 1
        return stock_run(layer, *tensors)

    def attach(monitor, own, worker):
        layers.append(list(own))
        after_loading(own)
        _let_spinning_threads_wait()
        stock_attach(monitor, own, worker)

    is_dummy = False
    preparation.check_kernels, CpuLayer._pack, DummySource.finish = check_kernels, pack, finish
    CudaLayer.run, Monitor.attach = run, attach
    Gpu.libraries = lambda _, codecs: runtime.gpu.libraries(codecs)
    frontend.libraries = _Emulated(runtime)
    memory.available_bytes = pinning.ram_bytes = lambda: ram_bytes
    runtime.gpu.controls.page_table_bytes_per_gib = pinning.PAGE_TABLE_BYTES_PER_GIB
    return layers


def _let_spinning_threads_wait():
    """The plugin's threads spin between steps, which here are slow and bring them no work."""
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # of a thread that has just ended
            if (task / "comm").read_text().startswith("moe-"):
                os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))


class _Emulated:
    """The front end compiles the runtime early, to learn whether it can."""

    def __init__(self, runtime):
        self._runtime = runtime

    def runtime_library(self, architecture):
        libraries.check_architecture(architecture)
        return self._runtime.gpu.libraries(())[0]
