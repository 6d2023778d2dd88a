"""The plugin on the made-up card. Its Python and its C++ run as they are, over the hollow runtime."""

import contextlib
import os
from pathlib import Path

from moe_plugin.backends.base import Layer
from moe_plugin.backends.checks import matrix as matrix_check
from moe_plugin.backends.cuda import pinning
from moe_plugin.backends.cuda.backend import CudaBackend
from moe_plugin.backends.cuda.compiling import libraries, toolkit
from moe_plugin.backends.cuda.experts import CudaLayer
from moe_plugin.backends.cuda.linear import timing
from moe_plugin.backends.cuda.linear.choice import LinearChooser
from moe_plugin.backends.cuda.linear.layer import CudaLinear
from moe_plugin.backends.vulkan.backend import VulkanBackend
from moe_plugin.host import memory
from moe_plugin.serving.telemetry.monitor import Monitor


def install(card, runtime, ram_bytes, after_loading):
    """Returns a list that will hold the plugin's layers: the model's, and then a draft's."""
    layers = []
    stock_check = CudaBackend._check_kernels
    stock_run = CudaLayer.run_experts
    stock_call = Layer.__call__
    stock_attach = Monitor.attach

    @contextlib.contextmanager
    def running_kernels():
        """The checks at start compare numbers, so for once the kernels run."""
        runtime.synchronize()
        runtime.gpu.controls.is_hollow = False
        try:
            yield
        finally:
            runtime.gpu.controls.is_hollow = True

    def check_kernels(_, *arguments, **keywords):
        with running_kernels():
            stock_check(runtime.gpu, *arguments, **keywords)

    def libraries_for(targets, codecs):
        """The front end compiles the runtime early, to learn whether it can."""
        libraries.check_compute_capability(int(targets[0]))
        return runtime.gpu.libraries(codecs)

    def run(layer, x, ids, weights, route_filter):
        if runtime.gpu.controls.is_hollow:  # or it is for the check
            note_run(layer)
        return stock_run(layer, x, ids, weights, route_filter)

    def call(layer, *tensors):
        """The CPU's and Vulkan's kernels really run."""
        if not isinstance(layer, CudaLayer):
            note_run(layer)
        return stock_call(layer, *tensors)

    def note_run(layer):
        layer.has_run = True
        card.events["layers captured" if card.is_capturing else "layers run outside graphs"] += 1

    def attach(monitor, own, *arguments):
        layers.append(list(own))
        Layer.__call__ = call
        after_loading(own)
        _let_spinning_threads_wait()
        stock_attach(monitor, own, *arguments)

    CudaBackend._check_kernels = check_kernels
    matrix_check.MAX_WIDTH = 256  # emulated kernels would take minutes at a real one
    CudaLayer.run_experts, Monitor.attach = run, attach
    CudaBackend.libraries = lambda _, codecs: runtime.gpu.libraries(codecs)
    CudaBackend.libraries_for = staticmethod(libraries_for)
    _follow_linear_layers(card, runtime, running_kernels)
    if card.is_amd:
        _beside_rocm(card)
    memory.available_bytes = pinning.ram_bytes = lambda: ram_bytes
    runtime.gpu.controls.page_table_bytes_per_gib = pinning.PAGE_TABLE_BYTES_PER_GIB
    return layers


def _follow_linear_layers(card, runtime, running_kernels):
    """Their checks run on the emulated GPU. Their timing runs on paper, at a small size, and its result is made up."""
    stock_check = LinearChooser._check
    stock_time = timing.time_kernels

    def check(_, *arguments):
        with running_kernels():
            return stock_check(runtime.gpu._linears, *arguments)

    def time_kernels(*arguments):
        stock_time(*arguments)
        return timing.LinearTiming(speed_up=2, most_tokens=64)

    def counting(method, name):
        def counted(layer, *arguments):
            if card.is_capturing:
                card.events[f"{name} captured"] += 1
            return method(layer, *arguments)

        return counted

    LinearChooser._check = check
    timing.PART_SHAPE = (16, 256)
    timing.time_kernels = time_kernels
    CudaLinear.multiply = counting(CudaLinear.multiply, "packed dense layers")
    CudaLinear.look_up = counting(CudaLinear.look_up, "packed embeddings")


def _beside_rocm(card):
    """Asking for CUDA's kernels is a fault."""

    def forbidden(*_):
        raise AssertionError("the plugin takes an AMD card for a CUDA one")

    VulkanBackend.free_bytes = lambda _: card.free_bytes  # as if it were the engine's card
    toolkit.find_toolkit = CudaBackend.libraries = CudaBackend.libraries_for = CudaBackend.prepare = forbidden


def _let_spinning_threads_wait():
    """The plugin's threads spin between steps, which here are slow and bring them no work."""
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # of a thread that has just ended
            if (task / "comm").read_text().startswith("moe-"):
                os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))
