"""The CUDA back end, built from its own sources against the stand-ins in tests/native/cuda. Tensors stay on the CPU."""

import contextlib
import ctypes
import dataclasses
import functools
import shlex
import threading
from ctypes import c_void_p
from types import SimpleNamespace
from unittest import mock

import torch

from moe_plugin.backends.cuda.backend import CudaBackend
from moe_plugin.backends.cuda.compiling import libraries
from moe_plugin.backends.cuda.linear.layer import CudaLinear
from moe_plugin.host import tiers
from moe_plugin.jit import cache
from support.devices.sanitizers import SANITIZING
from support.tools import ROOT

FOLDER = ROOT / "tests/native/cuda"
_AVX2 = tiers.TIERS["avx2"]
KNOBS = [
    "capacity",
    "refuses_registering",
    "refuses_host_allocating",
    "lacks_memory_operations",
    "cannot_capture_memory_operations",
    "garbles_copies",
    "holds_copies",
    "copy_delay_us",
    "kernel_delay_us",
    "is_paused",
    "ignores_events",
    "is_hollow",
    "runs_next_kernels",
    "link_bytes_per_us",
    "kernel_us",
    "page_table_bytes_per_gib",
    "pin_limit",
    "waits_go_wrong",
    "evaluates_waits_early",
    "launches_block",
]
_COUNTERS = [
    "device_bytes",
    "pinned_bytes",
    "allocations",
    "synchronizations",
    "kernels",
    "copied_bytes",
    "host_functions",
    "waits_for_memory",
    "forbidden_calls",
    "host_bytes_read",
    "host_bytes_written",
    "shared_host_reads",
    "pageable_bytes",
    "contexts",
    "modelled_ns",
    "modelled_link_ns",
    "graph_nodes",
]
_ENQUEUING = ("moe_cuda_forward", "moe_cuda_linear", "moe_cuda_decode_slab", "moe_cuda_decode_rows")
TROUBLES = {"writes are lost": 1, "waits miss the CPU": 2, "waits fail": 3, "waits never end": 4}  # for waits_go_wrong
# Reports every load and store to bus.cpp. The codecs' kernels would take too long with it, so one test adds it to them.
COUNTING = (
    *("-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0"),
    *("-U_FORTIFY_SOURCE", "-include", "counted_copies.h"),
)


class Controls(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in KNOBS + _COUNTERS]


@dataclasses.dataclass(frozen=True)
class _Emulated(cache.Library):
    named_by_macros: tuple = ()

    def inputs(self):
        return (*super().inputs(), *self.named_by_macros)


def _library(name, sources, *flags, inputs=()):
    vectors = _AVX2.flags if _AVX2 in tiers.runnable_tiers() else ()
    own = (
        *flags,
        "-O2",
        *SANITIZING,
        "-fno-strict-aliasing",
        "-Wno-psabi",
        *vectors,
        f"-iquote{FOLDER}",
        f"-I{FOLDER}",
        "-DMOE_DEVICE_CODE",
    )
    return _Emulated(f"emulated_{name}", sources, (*cache.COMMON_FLAGS, *map(shlex.quote, own)), None, inputs)


class EmulatedGpu(CudaBackend):
    """Torch's CPU operations are on no stream, so calls and replays are waited for, except within `asynchronous`."""

    def __init__(self):
        properties = SimpleNamespace(name="an emulated GPU", major=8, minor=0)
        with mock.patch.object(torch.cuda, "get_device_properties", return_value=properties):
            super().__init__(0)
        self.device = torch.device("cpu")
        self._thread = threading.local()
        sources = tuple(str(FOLDER / name) for name in ("bus.cpp", "runtime.cpp", "threads.cpp"))
        (path,) = cache.provide([_library("cuda", sources)])
        self._cuda = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        self._cuda.emulated_controls.restype = ctypes.POINTER(Controls)
        self.controls = self._cuda.emulated_controls().contents

    def libraries(self, codecs):
        return [self.emulated(library) for library in libraries.needed_for(self.compute_capability, codecs)]

    @functools.cache  # noqa: B019
    def emulated(self, real):
        if real.definitions:
            sources, flags = real.sources, (*real.definitions, "-include", real.kernels)
        else:
            unit = FOLDER / "one_unit.cpp"
            apart = [source for source in real.sources if source not in unit.read_text()]
            sources, flags = (*apart, str(unit)), () if SANITIZING else COUNTING
        return _library(real.name, sources, *flags, inputs=real.inputs())

    @functools.cached_property
    def runtime(self):
        runtime = CudaBackend.runtime.func(self)

        class Waiting:
            def __getattr__(_, name):
                function = getattr(runtime, name)
                return functools.partial(self._call_and_keep_pace, function) if name in _ENQUEUING else function

        return Waiting()

    def _call_and_keep_pace(self, function, *arguments):
        function(*arguments)
        self._keep_pace()

    def _keep_pace(self):
        if not (self.is_capturing() or getattr(self._thread, "is_asynchronous", False)):
            self.synchronize()

    @contextlib.contextmanager
    def _setting(self, name):
        setattr(self._thread, name, True)
        try:
            yield
        finally:
            setattr(self._thread, name, False)

    @contextlib.contextmanager
    def asynchronous(self):
        """The caller keeps every tensor alive until the end."""
        try:
            with self._setting("is_asynchronous"):
                yield
        finally:
            self.controls.is_paused = False
            self.synchronize()

    def stream(self):
        """Each thread has its own."""
        if not hasattr(self._thread, "stream"):
            self._thread.stream = c_void_p()
            self._cuda.emulated_new_stream(ctypes.byref(self._thread.stream))
        return self._thread.stream

    def is_capturing(self):
        return getattr(self._thread, "is_capturing", False)

    def free_bytes(self):
        return self.controls.capacity - self.controls.device_bytes

    def synchronize(self):
        assert self._cuda.emulated_synchronize() == 0, "a kernel's threads diverged, or a capture was under way"

    def drain(self):
        """This thread's stream alone."""
        assert self._cuda.emulated_drain(self.stream()) == 0

    def spend(self, microseconds):
        """Other work on this thread's stream, by the modelled clock."""
        self._cuda.emulated_spend(self.stream(), microseconds)

    def capture(self, function):
        graph = c_void_p()
        pool = []  # torch keeps a graph's memory for it
        allocate = CudaLinear._empty

        def from_pool(*arguments):
            pool.append(allocate(*arguments))
            return pool[-1]

        self._cuda.emulated_begin_capture(self.stream())
        try:
            with self._setting("is_capturing"), mock.patch.object(CudaLinear, "_empty", from_pool):
                function()
        finally:
            status = self._cuda.emulated_end_capture(self.stream(), ctypes.byref(graph))
        assert status == 0, "the capture was invalidated"

        def replay():
            assert self._cuda.emulated_replay(graph, self.stream()) == 0
            self._keep_pace()

        replay.pool = pool
        return replay


emulated_gpu = functools.cache(EmulatedGpu)


def open_gpu(index=None):
    return emulated_gpu()
