"""Precompiled headers, which libraries that are built together share.

Parsing the compiler's own headers is a third of a codec's build.
"""

import contextlib
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from moe_plugin.jit import toolchain

MIN_LIBRARIES = 4  # for fewer, precompiling costs more than it saves


@dataclass(frozen=True)
class Prelude:
    """A header that several libraries start with."""

    header: str  # the first that the libraries `-include`
    flags: tuple[str, ...]  # the libraries' flags, without those that tell them apart


@contextlib.contextmanager
def precompiled(prelude: Prelude, include: Path) -> Iterator[tuple[str, ...]]:
    """Precompile the header, and yield the flags with which GCC finds the result.

    If that is missing or does not suit, the compiler reads the header itself.
    """
    with tempfile.TemporaryDirectory(prefix="moe-plugin-", ignore_cleanup_errors=True) as folder:
        built = Path(folder) / f"{prelude.header}.gch"
        built.parent.mkdir(parents=True, exist_ok=True)
        words = shlex.split(" ".join([toolchain.compiler_command(), *prelude.flags]))
        source = Path(folder) / "prelude.h"
        source.write_text(f'#include "{prelude.header}"\n#include <algorithm>\n#include <array>\n#include <cmath>\n')
        command = [*words, "-fPIC", f"-I{include}", "-xc++-header", str(source), "-o", str(built)]
        if subprocess.run(command, capture_output=True).returncode:
            built.unlink(missing_ok=True)
        yield (shlex.quote(f"-iquote{folder}"),)
