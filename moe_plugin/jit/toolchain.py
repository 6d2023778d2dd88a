"""The compiler, driven through torch.utils.cpp_extension."""

import contextlib
import errno
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch.torch_version import TorchVersion

from moe_plugin.util.errors import BuildError

OLDEST_TORCH = "2.10"  # the stable ABI that csrc/cpu/bindings/torch_op.cpp targets
TORCH_TARGET_FLAG = "-DTORCH_TARGET_VERSION=0x020a000000000000"
COMPILER_REMEDY = (
    "Install GCC 11 or Clang 14 or later (apt-get install g++, or dnf install gcc-c++) or point CXX at one. "
    "For an image with no compiler, run `moe-plugin build` while building it."
)
_SHORTAGES = {
    errno.ENOSPC: "no space left on device",
    errno.EDQUOT: "quota exceeded",
    errno.EFBIG: "file too large|file size limit exceeded",
    errno.ENOMEM: "out of memory|memory exhausted|cannot allocate memory|killed signal|failed to map segment",
}


def compiler_command() -> str:
    """Return the compiler's command as a shell would take it. CXX may have several words, such as `ccache c++`."""
    chosen = os.environ.get("CXX", "").strip() or "c++"
    return shlex.quote(chosen) if shutil.which(chosen) else chosen


def compiler_version() -> str | None:
    """Return the compiler's version with any flags in CXX, or None if there is no working compiler."""
    try:
        command = [*shlex.split(compiler_command()), "--version"]
        output = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=True, timeout=60
        ).stdout
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    # GCC starts with whichever of its names it was called by.
    version = re.sub(r"^\S+(?= \()", "c++", output.partition("\n")[0])
    return " ".join([version, *(word for word in command[1:-1] if word.startswith("-"))])


@contextlib.contextmanager
def as_one_program(scratch: Path) -> Iterator[None]:
    """Point CXX at a script for the time being if it has several words, which cpp_extension would take for one name."""
    given = os.environ.get("CXX")
    if given is None or shutil.which(given):
        yield
        return
    with tempfile.TemporaryDirectory(prefix="compiler-", dir=scratch, ignore_cleanup_errors=True) as folder:
        script = Path(folder) / "c++"
        script.write_text(f'#!/bin/sh\nexec {shlex.join(shlex.split(compiler_command()))} "$@"\n')
        script.chmod(0o755)
        os.environ["CXX"] = str(script)
        try:
            yield
        finally:
            os.environ["CXX"] = given


def check_torch() -> None:
    """Raise if torch is too old for the compiled libraries."""
    if TorchVersion(torch.__version__) < f"{OLDEST_TORCH}.0.dev0":
        raise BuildError(f"torch {torch.__version__} is too old: install torch {OLDEST_TORCH} or later")


def _put_ninja_on_path() -> None:
    """Add ninja's folder to PATH, the only place where cpp_extension looks. Only an activated environment has it."""
    if shutil.which("ninja") is None:
        import ninja

        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), ninja.BIN_DIR])


def raise_if_short_of_room(printed: str) -> None:
    """Raise the OSError that a tool met, if its output shows that it ran out of disk space or memory."""
    for number, words in _SHORTAGES.items():
        if re.search(words, printed, re.IGNORECASE):
            raise OSError(number, os.strerror(number))


def compile_library(
    name: str, sources: Sequence[Path], flags: Sequence[str], include: Path, folder: Path, link_flags: Sequence[str]
) -> Path:
    """Build a shared library in `folder`, and return its file. A BuildError quotes the compiler's first errors."""
    from torch.utils import cpp_extension  # slow to import, and not needed with a warm cache

    _put_ninja_on_path()
    try:
        return Path(
            cpp_extension.load(
                name,
                [str(source) for source in sources],
                extra_cflags=list(flags),
                extra_ldflags=list(link_flags),
                extra_include_paths=[str(include)],
                build_directory=str(folder),
                with_cuda=False,
                is_python_module=False,
            )
        )
    except (RuntimeError, OSError, subprocess.SubprocessError) as error:
        raise_if_short_of_room(f"{error} {error.__cause__}")
        lines = str(error).splitlines()
        reasons = [line for line in lines[1:] if "error" in line.lower() and "-DTORCH" not in line] or lines[-3:]
        reason = "\n".join(f"  {line[:300]}" for line in reasons[:5])
        raise BuildError(f"{compiler_command()} could not compile {name}:\n{reason}\n{COMPILER_REMEDY}") from error
