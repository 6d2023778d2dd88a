"""Finds every file that a build reads, so that a library is rebuilt only when one of its own changes."""

import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)', re.MULTILINE)


def contents(names: Iterable[str], folders: Sequence[Path]) -> list[bytes]:
    """Reads the named files and all that they include, ignoring #if. A header in no folder is the system's."""
    found: dict[Path, bytes] = {}

    def visit(paths: Iterable[Path]) -> None:
        for path in paths:
            if path not in found and (file := _read(path)):
                found[path], included = file
                visit(folder / name for name in included for folder in (path.parent, *folders))

    visit(folder / name for name in names for folder in folders)
    return list(found.values())


@functools.cache
def _read(path: Path) -> tuple[bytes, list[str]] | None:
    if not path.is_file():
        return None
    return (text := path.read_bytes()), [name.decode() for name in _INCLUDE.findall(text)]
