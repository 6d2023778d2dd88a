"""Finds every file that a build reads, so that a library is rebuilt only when one of its own changes."""

import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)', re.MULTILINE)


def contents(names: Iterable[str], folders: Sequence[Path]) -> list[bytes]:
    """Return the bytes of the named files and of all that they include.

    It ignores #if. A header that is in none of the folders is the system's, and is left out.
    """
    found: dict[Path, bytes] = {}

    def visit(paths: Iterable[Path]) -> None:
        for path in paths:
            if path in found:
                continue
            file = _read(path)
            if file:
                found[path], included = file
                visit(folder / name for name in included for folder in (path.parent, *folders))

    visit(folder / name for name in names for folder in folders)
    return list(found.values())


@functools.cache
def _read(path: Path) -> tuple[bytes, list[str]] | None:
    """Return a file's bytes and the names that it includes, or None if there is no such file."""
    if not path.is_file():
        return None
    text = path.read_bytes()
    return text, [name.decode() for name in _INCLUDE.findall(text)]
