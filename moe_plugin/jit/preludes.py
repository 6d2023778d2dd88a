"""Parsing the compiler's own headers is a third of a codec's build, so libraries built together share that work."""

import contextlib
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from moe_plugin.jit import toolchain

WORTH_IT = 4  # libraries


@dataclass(frozen=True)
class Prelude:
    header: str  # the first that the libraries `-include`
    flags: tuple[str, ...]  # theirs, without those that tell them apart


@contextlib.contextmanager
def precompiled(prelude: Prelude, include: Path) -> Iterator[tuple[str, ...]]:
    """Gives the flags with which GCC finds it. If it is missing or does not suit, the header itself is read."""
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
