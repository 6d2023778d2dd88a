"""The driver, and the libraries that compile kernels while an engine runs. Launching one of those does nothing."""

import ctypes
import importlib
import sys
from pathlib import Path
from unittest.mock import MagicMock

import torch

from moe_plugin.jit import cache

_FOLDER = Path(__file__).parent


class Driver(cache.Library):
    def compile(self, folder, own_flags=(), link_flags=()):
        return super().compile(folder, own_flags, ("-Wl,-soname,libcuda.so.1",))


class Kernels:
    """A compiled module or a kernel. Unlike a mock it keeps no argument, since those would hold on to VRAM."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *_, **__):
        return self

    def __gt__(self, _):
        return False  # it has been asked how much scratch it needs

    def __iter__(self):
        return iter(())

    def __getitem__(self, _):
        return self


def compiled(*_, **__):
    return Kernels()


def replace_everywhere(stock, replacement):
    """In every module of its package that has imported it by name."""
    package = stock.__module__.partition(".")[0]
    for name, module in list(sys.modules.items()):
        if name.startswith(package):
            vars(module).update({key: replacement for key, value in vars(module).items() if value is stock})


def load_driver():
    """The engines' own libraries link to it, and must load to register their operations."""
    (path,) = cache.provide([Driver("absent_driver", (str(_FOLDER / "driver.cpp"),), ("-O1",), (str(_FOLDER),))])
    ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


def install(card):
    _triton(card)
    _inductor()
    _cute(card)
    _flashinfer()
    importlib.import_module("tilelang.jit").JITImpl.__call__ = compiled


def _cute(card):
    cute = importlib.import_module("cutlass.cute")
    importlib.import_module("cutlass.cute.experimental").compile = cute.compile = Kernels()
    cute.runtime.from_dlpack = compiled
    hardware = importlib.import_module("cutlass.utils").HardwareInfo
    hardware.__init__ = Kernels.__init__
    hardware.get_max_active_clusters = lambda _, size, *__: card.properties.multi_processor_count // size


def _flashinfer():
    tuner = importlib.import_module("flashinfer.autotuner").AutoTuner
    tuner.is_tuning_mode = property(lambda _: False, lambda *_: None)
    jit = importlib.import_module("flashinfer.jit")
    for downloading in (jit.gen_trtllm_gen_fmha_module, jit.setup_cubin_loader):
        replace_everywhere(downloading, compiled)
    core = importlib.import_module("flashinfer.jit.core")
    for spec in vars(core).values():
        if isinstance(spec, type) and "build_and_load" in vars(spec):
            spec.build_and_load = compiled
    importlib.import_module("flashinfer.sampling").get_seed_and_offset = lambda *_, **__: (0, 0)
    # These have compiled code plan the launch. They write to an output that their caller has allocated.
    for module, name in (
        ("cudnn.prefill", "prepare_cudnn_batch_prefill"),
        ("mla._sparse_mla_sm120._api", "_sparse_mla_sm120_paged_attention"),
        ("mla._sparse_mla_sm120._prepared", "functional_run"),
    ):
        replace_everywhere(getattr(importlib.import_module(f"flashinfer.{module}"), name), compiled)


def _inductor():
    """Functions that would go to it run as they are. vLLM has a back end of its own, which is kept."""
    stock = torch.compile

    def compile(function=None, *, backend="inductor", **options):
        if backend != "inductor":
            return stock(function, backend=backend, **options)
        return function or (lambda later: later)

    torch.compile = compile


def _triton(card):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import autotuner, driver, jit

    jit.JITFunction.run = autotuner.Autotuner.run = autotuner.Heuristics.run = compiled
    autotuner.Autotuner.best_config = property(lambda tuner: tuner.configs[0])
    driver.set_active(active := MagicMock())
    active.get_current_target.return_value = GPUTarget("hip" if card.is_amd else "cuda", card.architecture, 32)
    active.utils.get_device_properties.return_value = {
        "max_shared_mem": card.properties.shared_memory_per_block_optin,
        "multiprocessor_count": card.properties.multi_processor_count,
    }
