"""The CUDA back end as nvcc compiles it, run by the interpreter of PTX in tests/native/ptx. Tensors stay on the CPU."""

import contextlib
import ctypes
import dataclasses
import functools
import shlex
from ctypes import c_bool, c_char_p, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from moe_plugin.backends.base import Options
from moe_plugin.backends.cuda.backend import CudaBackend
from moe_plugin.backends.cuda.compiling import libraries, toolkit
from moe_plugin.backends.cuda.experts import CudaLayer
from moe_plugin.backends.cuda.linear.layer import CudaLinear
from moe_plugin.host import tiers
from moe_plugin.jit import c_api, cache
from support.devices.nvcc_builds import RUNTIME_ARCHITECTURE, NvccBuild
from support.tools import ROOT, lacking

FOLDER = ROOT / "tests/native/ptx"
_ONE_UNIT = ROOT / "tests/native/cuda/one_unit.cpp"
_AVX2 = tiers.TIERS["avx2"]


def _host_flags():
    """Returns the flags for C++ that includes CUDA's real headers."""
    nvcc = toolkit.find_toolkit() or lacking("nvcc")
    return (*cache.COMMON_FLAGS, *(shlex.quote(f"-isystem{flag.removeprefix('-I')}") for flag in nvcc.include_flags))


@dataclasses.dataclass(frozen=True)
class _InterpreterLibrary(cache.Library):
    def compile(self, folder, own_flags=(), link_flags=()):
        # With a version of their own, its functions are not mistaken for those of a real runtime that torch has loaded.
        return super().compile(folder, own_flags, ["-Wl,--default-symver"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class _InterpretedLibrary(cache.Library):
    """nvcc's object file and some C++, linked to the interpreter in place of CUDA's runtime."""

    kernels: NvccBuild
    interpreter: Path

    def inputs(self):
        return (*self.sources, *self.kernels.inputs())

    def compiler(self):
        return self.kernels.compiler()

    def compile(self, folder, own_flags=(), link_flags=()):
        (folder / "kernels.o").write_bytes(self.kernels.read("kernels.o"))
        # The sources that the emulation compiles as one unit are one here too, which takes a third of the time.
        together = [source for source in self.sources if source in _ONE_UNIT.read_text()]
        apart = [source for source in self.sources if source not in together]
        (folder / "unit.cpp").write_text("".join(f'#include "{source}"\n' for source in together))
        host = cache.Library(self.name, (str(folder / "unit.cpp"), *apart), self.flags)
        linked = (str(folder / "kernels.o"), str(self.interpreter), "-Wl,--no-undefined")
        return host.compile(folder, ["-O1"], list(map(shlex.quote, linked)))


class Interpreter:
    """The interpreter's library, with CUDA's functions in `cuda`."""

    def __init__(self):
        vectors = _AVX2.flags if _AVX2 in tiers.runnable_tiers() else ()
        flags = (*_host_flags(), *vectors, "-O2", "-fvect-cost-model=dynamic", "-fno-strict-aliasing")
        (self._path,) = cache.provide([_InterpreterLibrary("ptx_interpreter", (str(FOLDER / "library.cpp"),), flags)])
        self.cuda = ctypes.CDLL(str(self._path))
        self.cuda.ptx_take_fault.restype = c_char_p
        self.cuda.ptx_take_trace.restype = c_char_p
        self._lent = {}

    def link(self, kernels, sources=()):
        """Returns a library that runs an NvccBuild here."""
        name = f"interpreted_{kernels.name}"
        return _InterpretedLibrary(name, sources, _host_flags(), kernels=kernels, interpreter=self._path)

    def lend(self, tensor):
        """Lets kernels use a tensor's storage until `reset`, and returns the tensor's address."""
        storage = tensor.untyped_storage()
        self._lent[storage.data_ptr()] = storage
        self.cuda.ptx_lend(c_void_p(storage.data_ptr()), c_size_t(storage.nbytes()))
        return c_void_p(tensor.data_ptr())

    def take_fault(self):
        """Returns the first fault, or an empty text. Until it has been taken, nothing more runs."""
        return self.cuda.ptx_take_fault().decode()

    def take_trace(self):
        """Returns the kernels that have run since the last call, each with the set of its `file:line` that did."""
        rows = [row.split("\t") for row in self.cuda.ptx_take_trace().decode().splitlines()]
        return {kernel: set(lines) for kernel, *lines in rows}

    @contextlib.contextmanager
    def disordered(self):
        """Meanwhile fresh memory holds noise in place of NaN, and blocks and warps run in reverse order."""
        self.cuda.ptx_set_disordered(c_bool(True))
        try:
            yield
        finally:
            self.cuda.ptx_set_disordered(c_bool(False))

    def reset(self):
        """Takes back every tensor, forgets the trace, and fails on a fault that no one has taken."""
        for address in self._lent:
            self.cuda.ptx_take_back(c_void_p(address))
        self._lent.clear()
        self.take_trace()
        assert self.take_fault() == ""


interpreter = functools.cache(Interpreter)


class InterpretedGpu(CudaBackend):
    """A GPU with one stream, which runs its work at once.

    Its runtime may be compiled for another architecture than its codecs, which saves building one for each.
    """

    def __init__(self, architecture, runtime_architecture=RUNTIME_ARCHITECTURE):
        properties = SimpleNamespace(name="an interpreted GPU", major=architecture // 10, minor=architecture % 10)
        with mock.patch.object(torch.cuda, "get_device_properties", return_value=properties):
            super().__init__(0)
        self.device = torch.device("cpu")
        self._runtime_architecture = runtime_architecture
        self._interpreter = interpreter()

    def libraries(self, codecs):
        runtime = libraries.runtime_library(self._runtime_architecture)
        real = [runtime, *(libraries.codec_library(self.compute_capability, codec) for codec in codecs)]
        return [self._interpreter.link(self.build_of(library), library.sources) for library in real]

    def build_of(self, library):
        """Returns the NvccBuild of a real library's kernels."""
        return NvccBuild.of(library)

    def stream(self):
        return None

    def is_capturing(self):
        return False

    def free_bytes(self):
        return 8 << 30

    def synchronize(self):
        if self._interpreter.cuda.cudaDeviceSynchronize() != 0:
            raise RuntimeError("a kernel has faulted")

    def linear(self, weights, precision="fast", most_tokens=64, in_ram=False):
        """Returns a linear layer that has had no check at start. Its kernels may use the tensors of its calls."""
        options = Options(precision)
        tier = tiers.candidate_tiers()[0]
        interpreter = self._interpreter

        class Lending(CudaLinear):
            def _empty(self, *arguments):
                return lent(super()._empty(*arguments))

            def multiply(self, x):
                return super().multiply(lent(x))

            def look_up(self, ids, dtype):
                return super().look_up(lent(ids), dtype)

        def lent(tensor):
            interpreter.lend(tensor)
            return tensor

        layer = Lending(self, weights, tier, options, most_tokens, in_ram)
        if not in_ram:
            lent(layer.packed)
        return layer

    @contextlib.contextmanager
    def installed(self):
        """Meanwhile device="cuda" means this GPU, whose kernels may use the tensors of a call and no others."""
        native_batch = c_api.batch
        native_filter = CudaLayer._native_filter

        def lending_batch(api, *tensors):
            for tensor in tensors:
                self._interpreter.lend(tensor)
            return native_batch(api, *tensors)

        def lending_filter(layer, route_filter):
            for tensor in (route_filter.is_padding, route_filter.real_rows, route_filter.expert_map):
                if tensor is not None:
                    self._interpreter.lend(tensor)
            return native_filter(layer, route_filter)

        with (
            mock.patch.object(CudaBackend, "open", staticmethod(lambda index=None: self)),
            mock.patch.object(c_api, "batch", lending_batch),
            mock.patch.object(CudaLayer, "_native_filter", lending_filter),
        ):
            yield self
