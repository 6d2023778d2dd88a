"""Lists, checks and removes the entries of a store."""

import contextlib
import fcntl
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from moe_plugin.storage import entry, pager
from moe_plugin.storage.layer_file import MAGIC, PARTIAL, Description, LayerFile, UnusableError
from moe_plugin.util.errors import PluginError

_OWN_FILE = re.compile(rf"layer[\d_-]*({entry.EXPERTS}|{entry.SCORES})(\.[0-9a-f]{{32}}{PARTIAL})?")


@dataclass(frozen=True)
class Listing:
    name: str
    model: str | None  # this and the next three are unknown if no layer can be read
    checkpoint: str | None
    share: str | None
    format: str | None
    layers: int
    bytes: int
    state: Literal["current", "stale", "damaged"]
    in_use: bool
    unused_days: float


@dataclass(frozen=True)
class Verdict:
    name: str
    checked_bytes: int
    problems: list[str]


@dataclass(frozen=True)
class Pruned:
    name: str
    freed_bytes: int
    outcome: Literal["removed", "cleaned", "kept", "in use"]


def entries(store: Path) -> list[Path]:
    if not store.is_dir():
        raise ValueError(f"{store} is no folder. Give the one that --moe-store names.")
    named = (path for path in sorted(store.iterdir()) if entry.NAME.fullmatch(path.name) and not path.is_symlink())
    return [folder for folder in named if folder.is_dir() and _own_files(folder)]


def _own_files(folder: Path) -> list[Path]:
    """Those that have a name of ours, and start as ours do or were cut off before they could."""

    def is_ours(path: Path) -> bool:
        if not _OWN_FILE.fullmatch(path.name) or path.is_symlink() or not path.is_file():
            return False
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            return MAGIC.startswith(file.read(len(MAGIC)))
        return False

    return list(filter(is_ours, sorted(folder.iterdir())))


def _layers(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob(f"*{entry.EXPERTS}")) if _OWN_FILE.fullmatch(path.name)]


def _read(path: Path) -> Description | None:
    with contextlib.suppress(UnusableError, FileNotFoundError):
        return LayerFile(path).description
    return None


def _is_open(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def describe(folder: Path) -> Listing:
    sound, statuses = list(filter(None, read := list(map(_read, _layers(folder))))), []
    for path in _own_files(folder):
        with contextlib.suppress(FileNotFoundError):  # a server has just finished writing it
            statuses.append(path.stat())
    formats = dict.fromkeys(each.format for layer in sound for each in layer.projections if each)
    is_stale = not all(layer.origin.is_unchanged() for layer in sound)
    used_at = max((status.st_mtime for status in statuses), default=0)
    return Listing(
        folder.name,
        model=sound[0].model if sound else None,
        checkpoint=sound[0].origin.path if sound else None,
        share=sound[0].share if sound else None,
        format="+".join(formats) or None,
        layers=len(sound),
        bytes=sum(status.st_size for status in statuses),
        state="stale" if is_stale else "current" if sound and all(read) else "damaged",
        in_use=any(map(_is_open, _layers(folder))),
        unused_days=max(round((time.time() - used_at) / 86400, 2), 0),
    )


def verify(folder: Path) -> Verdict:
    checked, problems = 0, []
    for path in _layers(folder):
        try:
            pager.check(file := LayerFile(path))
            checked += file.nbytes
        except UnusableError as error:
            problems.append(f"{path} {error}. The next start of the server packs that layer again.")
        except PluginError as error:
            problems.append(str(error))
    return Verdict(folder.name, checked, problems)


def prune(folder: Path, whole: bool) -> Pruned:
    """Removes the entry, or else only what no server could use. A file that the store did not write stays."""
    with contextlib.suppress(Timeout), FileLock(folder / entry.LOCK, timeout=0):
        if not any(map(_is_open, _layers(folder))):
            return _prune(folder, whole)
    return Pruned(folder.name, 0, "in use")


def _prune(folder: Path, whole: bool) -> Pruned:
    files, useful = _own_files(folder), set() if whole else set(_useful(folder))
    sizes = {path: path.stat().st_size for path in files if path not in useful}
    for path in sizes:
        path.unlink()
    if useful:
        return Pruned(folder.name, sum(sizes.values()), "cleaned" if sizes else "kept")
    (folder / entry.LOCK).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # it holds something of someone else's
        folder.rmdir()
    return Pruned(folder.name, sum(sizes.values()), "removed")


def _useful(folder: Path) -> Iterator[Path]:
    for path in _layers(folder):
        if (description := _read(path)) and description.origin.is_unchanged():
            yield from (path, path.with_suffix(entry.SCORES))
