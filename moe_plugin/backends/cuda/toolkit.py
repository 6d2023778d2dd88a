"""Finds nvcc and drives it. cpp_extension will not beside a CPU-only torch, and misses the nvcc that pip brings."""

import ctypes
import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from moe_plugin.jit import toolchain
from moe_plugin.util.errors import BuildError

NVCC_VARIABLE = "CUDACXX"
OLDEST_RELEASE = 12
OLDEST_ARCHITECTURE = 80
REMEDY = (
    f"Install CUDA {OLDEST_RELEASE} or later (pip install 'cuda-toolkit[nvcc,cudart,cccl]==13.0.*' will do), or point "
    f"{NVCC_VARIABLE} at its nvcc. For an image without it, run `moe-plugin build --device cuda` while building it."
)
# Without contraction, an operation rounds the same way in every kernel that it is inlined into.
_FLAGS = ("-std=c++20", "-O3", "-fmad=false", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-fvisibility=hidden")


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    version: tuple[int, ...]
    root: Path
    architectures: tuple[int, ...]

    def __str__(self) -> str:
        return f"nvcc {'.'.join(map(str, self.version))}"

    @property
    def include_flags(self) -> list[str]:
        return [f"-I{folder}" for folder in self._folders("include")]

    @property
    def link_flags(self) -> list[str]:
        """The runtime is private to each library, so it need not be the release that torch has loaded."""
        folders = (*self._folders("lib64"), *self._folders("lib"))
        return [*(f"-L{folder}" for folder in folders), "-lcudart_static", "-ldl", "-lrt", "-Wl,--exclude-libs,ALL"]

    def _folders(self, name: str) -> list[Path]:
        return [*self.root.glob(name), *self.root.glob(f"targets/*/{name}")]

    def compile(self, source: Path, architectures: Sequence[int], flags: Sequence[str], output: Path) -> str:
        """Returns what nvcc printed. No PTX is kept, since a driver older than nvcc could not compile it."""
        targets = [f"-gencode=arch=compute_{each},code=sm_{each}" for each in architectures]
        compiler = ["-ccbin", shlex.split(toolchain.compiler_command())[-1]] if "CXX" in os.environ else []
        command = [self.nvcc, *compiler, *_FLAGS, *targets, *flags]
        result = subprocess.run(
            [*command, "-c", source, "-o", output], capture_output=True, text=True, errors="replace"
        )
        printed = result.stdout + result.stderr
        if result.returncode:
            lines = [line for line in printed.splitlines() if re.search("error|fatal", line)] or printed.splitlines()
            reason = "\n".join(f"  {line[:300]}" for line in lines[:5])
            raise BuildError(
                f"{self.nvcc} could not compile {source.name}:\n{reason}\n"
                f"Point CXX at a compiler that this nvcc supports, or {NVCC_VARIABLE} at another nvcc."
            )
        return printed


def find_toolkit(architecture: int | None = None) -> Toolkit | None:
    """The first that suits best. If none can compile for the architecture, it is one whose error will say so."""
    torchs = tuple(map(int, (torch.version.cuda or "0.0").split(".")[:2]))
    newest = driver_release() or (torchs[0], 99)  # whatever driver there will be, it runs torch's major release

    def drawbacks(toolkit: Toolkit) -> tuple[bool, ...]:
        return (
            architecture is not None and architecture not in toolkit.architectures,
            toolkit.version[0] > newest[0],  # the driver refuses it
            toolkit.version[:2] > newest,  # it runs, but only by the compatibility of minor releases
            toolkit.version[0] != torchs[0],
        )

    return min((toolkit for nvcc in _candidates() if (toolkit := _examine(nvcc))), key=drawbacks, default=None)


@functools.cache
def driver_release() -> tuple[int, int] | None:
    """The newest CUDA release that the driver supports. Asking does not initialize CUDA."""
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    except (OSError, AttributeError):
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def _candidates() -> Iterator[str]:
    if chosen := os.environ.get(NVCC_VARIABLE):
        yield chosen
        return
    if home := os.environ.get("CUDA_HOME"):
        yield f"{home}/bin/nvcc"
    yield shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    yield from (str(nvcc) for folder in sys.path for nvcc in Path(folder).glob("nvidia/cu*/bin/nvcc"))


@functools.cache
def _examine(nvcc: str) -> Toolkit | None:
    def ask(*arguments: str) -> str:
        result = subprocess.run([nvcc, *arguments], capture_output=True, text=True, errors="replace", timeout=60)
        return result.stdout + result.stderr

    try:
        version = re.search(r", V(\d+)\.(\d+)\.(\d+)", ask("--version"))
        if not version or int(version[1]) < OLDEST_RELEASE:
            return None
        folder = re.search(r"_HERE_=(.*)", ask("--dryrun", "-E", "-x", "cu", os.devnull))  # nvcc may be a wrapper
        architectures = sorted(map(int, re.findall(r"sm_(\d+)", ask("--list-gpu-code"))))
    except (OSError, subprocess.SubprocessError):
        return None
    root = (Path(folder[1]) if folder else Path(shutil.which(nvcc) or nvcc).resolve().parent).parent
    return Toolkit(nvcc, tuple(map(int, version.groups())), root, tuple(architectures))
