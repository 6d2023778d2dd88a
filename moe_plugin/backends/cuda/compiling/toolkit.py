"""Finds nvcc and runs it.

torch's cpp_extension will not run nvcc if torch was built for the CPU only, and misses the nvcc that pip installs.
"""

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

from moe_plugin.backends.cuda.compiling import nvcc_failures
from moe_plugin.jit import toolchain
from moe_plugin.util.errors import BuildError

NVCC_VARIABLE = "CUDACXX"
OLDEST_RELEASE = (12, 2)  # before it, fp16's conversions cannot be called from code that the CPU shares
OLDEST_COMPUTE_CAPABILITY = 80
_OLDEST_NAME = f"CUDA {OLDEST_RELEASE[0]}.{OLDEST_RELEASE[1]}"
REMEDY = (
    f"Install {_OLDEST_NAME} or later ({nvcc_failures.PIP_COMMAND} will do), or point {NVCC_VARIABLE} at its nvcc. "
    "For an image without it, run `moe-plugin build --device cuda` while building it."
)
_FLAGS = (
    "-std=c++20",
    "-O3",
    "-fmad=false",  # so that an operation rounds the same way in every kernel that it is inlined into
    "--expt-relaxed-constexpr",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    # With _GNU_SOURCE, glibc 2.42 and later declare rsqrt, and CUDA up to 13.1 declares it otherwise.
    # Without it, <mutex> does not compile, so no kernel's source may include that.
    "-U_GNU_SOURCE",
    "-D_DEFAULT_SOURCE",
)


@dataclass(frozen=True)
class Toolkit:
    """An installed CUDA toolkit."""

    nvcc: str
    version: tuple[int, ...]
    root: Path
    compute_capabilities: tuple[int, ...]  # that it can compile for

    def __str__(self) -> str:
        return f"nvcc {'.'.join(map(str, self.version))}"

    @property
    def include_flags(self) -> list[str]:
        return [f"-I{folder}" for folder in self._folders("include")]

    @property
    def link_flags(self) -> list[str]:
        """The flags that link CUDA's runtime privately, so that it need not be the release that torch has loaded."""
        folders = (*self._folders("lib64"), *self._folders("lib"))
        return [*(f"-L{folder}" for folder in folders), "-lcudart_static", "-ldl", "-lrt", "-Wl,--exclude-libs,ALL"]

    def _folders(self, name: str) -> list[Path]:
        return [*self.root.glob(name), *self.root.glob(f"targets/*/{name}")]

    def compile(self, source: Path, compute_capabilities: Sequence[int], flags: Sequence[str], output: Path) -> str:
        """Compile an object file, and return what nvcc printed.

        No PTX is kept, since a driver older than nvcc could not compile it.
        """
        targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in compute_capabilities]
        compiler = ["-ccbin", shlex.split(toolchain.compiler_command())[-1]] if "CXX" in os.environ else []
        command = [self.nvcc, *compiler, *_FLAGS, *targets, *flags]
        result = subprocess.run(
            [*command, "-c", source, "-o", output], capture_output=True, text=True, errors="replace"
        )
        printed = result.stdout + result.stderr
        if result.returncode:
            raise BuildError(
                f"{self}, at {self.nvcc}, could not compile {source.name}:\n{nvcc_failures.explain(printed)}"
            )
        return printed


def find_toolkit(compute_capability: int | None = None) -> Toolkit | None:
    """Return the toolkit that suits best. If none can compile for the GPU, it is one whose error will say so."""
    return next(iter(toolkits_to_try(compute_capability)), None)


def toolkits_to_try(compute_capability: int | None = None) -> list[Toolkit]:
    """Return the toolkit that suits best, and then every other that can compile for the GPU and run on the driver."""
    torch_release = tuple(map(int, (torch.version.cuda or "0.0").split(".")[:2]))
    # With no driver here, whichever there will be runs torch's major release. A torch without CUDA sets no limit.
    newest = driver_release() or (torch_release[0] or 99, 99)

    def obstacles(toolkit: Toolkit) -> tuple[bool, ...]:
        return (
            compute_capability is not None and compute_capability not in toolkit.compute_capabilities,
            toolkit.version[0] > newest[0],  # the driver refuses it
        )

    def drawbacks(toolkit: Toolkit) -> tuple[bool, ...]:
        return (
            *obstacles(toolkit),
            toolkit.version[:2] > newest,  # it runs, but only by the compatibility of minor releases
            toolkit.version[0] != torch_release[0],
        )

    ranked = sorted((toolkit for toolkit in _installed() if toolkit.version >= OLDEST_RELEASE), key=drawbacks)
    return ranked[:1] + [toolkit for toolkit in ranked[1:] if not any(obstacles(toolkit))]


def describe_lack() -> str:
    """Return a message that no nvcc will do, which names those that are too old."""
    lack = f"there is no nvcc of {_OLDEST_NAME} or later"
    too_old = ", ".join(f"{toolkit.nvcc} is {toolkit}" for toolkit in _installed())
    return f"{lack} ({too_old})" if too_old else lack


def _installed() -> list[Toolkit]:
    """Return every toolkit that is found, once, even if several paths lead to it."""
    by_root: dict[Path, Toolkit] = {}
    for toolkit in filter(None, map(_examine, _candidates())):
        by_root.setdefault(toolkit.root.resolve(), toolkit)
    return list(by_root.values())


@functools.cache
def driver_release() -> tuple[int, int] | None:
    """Return the newest CUDA release that the driver supports. Asking does not initialize CUDA."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def _candidates() -> Iterator[str]:
    """Yield the paths at which an nvcc may be, or only the one that the user has chosen."""
    chosen = os.environ.get(NVCC_VARIABLE)
    if chosen:
        yield chosen
        return
    home = os.environ.get("CUDA_HOME")
    if home:
        yield f"{home}/bin/nvcc"
    yield shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    yield from (str(nvcc) for folder in sys.path for nvcc in Path(folder).glob("nvidia/cu*/bin/nvcc"))


@functools.cache
def _examine(nvcc: str) -> Toolkit | None:
    """Return the toolkit of that nvcc, or None if it does not run."""

    def ask(*arguments: str) -> str:
        result = subprocess.run([nvcc, *arguments], capture_output=True, text=True, errors="replace", timeout=60)
        return result.stdout + result.stderr

    try:
        version = re.search(r", V(\d+)\.(\d+)\.(\d+)", ask("--version"))
        if not version:
            return None
        folder = re.search(r"_HERE_=(.*)", ask("--dryrun", "-E", "-x", "cu", os.devnull))  # nvcc may be a wrapper
        compute_capabilities = sorted(map(int, re.findall(r"sm_(\d+)", ask("--list-gpu-code"))))
    except (OSError, subprocess.SubprocessError):
        return None
    bin_folder = Path(folder[1]) if folder else Path(shutil.which(nvcc) or nvcc).resolve().parent
    return Toolkit(nvcc, tuple(map(int, version.groups())), bin_folder.parent, tuple(compute_capabilities))
