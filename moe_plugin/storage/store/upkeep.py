"""Lists, checks and removes the entries of a store."""

import contextlib
import fcntl
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from moe_plugin.storage.store import entry, pager
from moe_plugin.storage.store.layer_file import MAGIC, PARTIAL, DamagedError, Description, LayerFile, UnusableError
from moe_plugin.storage.store.record import Record
from moe_plugin.util.errors import PluginError

_STORE_FILE = re.compile(
    rf"(layer[\d_-]*({entry.EXPERTS}|{entry.SCORES})|{entry.RECORD}|{entry.HASHES})(\.[0-9a-f]{{32}}{PARTIAL})?"
)
_PACKED_AGAIN = "The next start of the server packs that layer again."

# Returns the numbers of the MoE layers of the checkpoint at a path, for an entry that has no record of its own.
LayersAt = Callable[[Path], set[int]]
State = Literal["current", "incomplete", "stale", "damaged"]


@dataclass(frozen=True)
class Listing:
    """What `moe-plugin store list` shows of an entry."""

    name: str
    model: str | None  # this and the next three are unknown if no layer can be read
    checkpoint: str | None
    share: str | None
    format: str | None
    layers: int
    bytes: int
    state: State
    in_use: bool
    unused_days: float
    missing_layers: int | None  # unknown if the entry has no record, and its checkpoint is gone


@dataclass(frozen=True)
class Verdict:
    """What `moe-plugin store verify` found in an entry."""

    name: str
    checked_bytes: int
    problems: list[str]


@dataclass(frozen=True)
class Pruned:
    """What `moe-plugin store prune` did to an entry."""

    name: str
    freed_bytes: int
    outcome: Literal["removed", "cleaned", "kept", "in use"]


def entries(store: Path) -> list[Path]:
    """Return the folders of a store that hold any of its files."""
    if not store.is_dir():
        raise ValueError(f"{store} is no folder. Give the one that --moe-store names.")
    return list(filter(_store_files, entry.folders(store)))


def _store_files(folder: Path) -> list[Path]:
    """Return the files that the store wrote: they have its names, and start with MAGIC or are cut off within it."""

    def is_ours(path: Path) -> bool:
        if not _STORE_FILE.fullmatch(path.name) or path.is_symlink() or not path.is_file():
            return False
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            return MAGIC.startswith(file.read(len(MAGIC)))
        return False

    return list(filter(is_ours, sorted(folder.iterdir())))


def _is_damaged(path: Path) -> bool:
    """Return whether a layer's file is of no use to any release, as far as its size and its trailer show."""
    try:
        LayerFile(path)
    except (UnusableError, FileNotFoundError) as error:
        return isinstance(error, DamagedError)
    return False


def _is_open(path: Path) -> bool:
    """Return whether any process has a layer's file open, which it shows by a shared lock."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _missing(folder: Path, layers: dict[str, Description], layers_at: LayersAt | None) -> list[str] | None:
    """Return the names of the files that an entry lacks, or None if nothing says which it needs."""
    record = Record.read(folder)
    if record:
        needed = set(record.layers)
    else:
        checkpoints = {Path(layer.origin.path) for layer in layers.values()}
        numbers = {number for path in checkpoints for number in layers_at(path)} if layers_at else set()
        needed = {f"layer-{number}{entry.EXPERTS}" for number in numbers}
    present = {path.name for path in entry.layer_paths(folder)}
    return sorted(needed - present) if needed else None


def _misnamed(folder: Path, layers: dict[str, Description]) -> set[str]:
    """Return the files that are not known to be the layers that their names say."""
    record = Record.read(folder)
    if record:
        return {name for name, layer in layers.items() if not record.accepts(name, layer)}
    return entry.possible_copies(layers)


def describe(folder: Path, layers_at: LayersAt | None = None) -> Listing:
    """Return an entry's listing. It reads the layers' trailers, but none of their experts."""
    record = Record.read(folder)
    readable = entry.descriptions(folder)
    misnamed = _misnamed(folder, readable)
    layers = [layer for name, layer in readable.items() if name not in misnamed]
    unreadable = [path for path in entry.layer_paths(folder) if path.name not in readable]
    missing = _missing(folder, readable, layers_at)
    if record and record.origins:
        origins = record.origins
        is_source_there = any(origin.is_unchanged() for origin in origins)
    else:
        origins = [layer.origin for layer in layers]
        is_source_there = all(origin.is_unchanged() for origin in origins)

    state: State = "current"
    is_damaged = misnamed or any(map(_is_damaged, unreadable))
    if not is_source_there or (unreadable and not is_damaged):  # another release may be able to read those
        state = "stale"
    elif is_damaged:
        state = "damaged"
    elif missing or not layers:
        state = "incomplete"

    statuses = {}
    for path in _store_files(folder):
        with contextlib.suppress(FileNotFoundError):  # a server has just finished writing it
            statuses[path.name] = path.stat()
    used_at = max((status.st_mtime for name, status in statuses.items() if name != entry.HASHES), default=0)
    formats = dict.fromkeys(stored.format for layer in layers for stored in layer.projections if stored)
    return Listing(
        folder.name,
        model=layers[0].model if layers else None,
        checkpoint=origins[-1].path if layers else None,
        share=layers[0].share if layers else None,
        format="+".join(formats) or None,
        layers=len(layers),
        bytes=sum(status.st_size for name, status in statuses.items() if name.startswith("layer")),
        state=state,
        in_use=any(map(_is_open, entry.layer_paths(folder))),
        unused_days=max(round((time.time() - used_at) / 86400, 2), 0),
        missing_layers=None if missing is None else len(missing),
    )


def verify(folder: Path, layers_at: LayersAt | None = None) -> Verdict:
    """Read every expert of an entry, and return the problems. A layer that proves damaged is removed."""
    readable = entry.descriptions(folder)
    misnamed = _misnamed(folder, readable)
    checked = 0
    problems = []
    missing = _missing(folder, readable, layers_at)
    if missing:
        problems.append(
            f"{folder} is incomplete: it lacks {len(missing)} of its layers, such as {missing[0]}. "
            "Start the server to pack them, and keep the checkpoint until then."
        )
    for path in entry.layer_paths(folder):
        try:
            file = LayerFile(path)
            if path.name in misnamed:
                raise UnusableError("is not known to be the layer that its name says")
            pager.check(file)
            checked += file.nbytes
        except UnusableError as error:
            problems.append(f"{path} {error}. {_PACKED_AGAIN}")
        except FileNotFoundError:  # a running server removes a file that it finds damaged
            problems.append(f"{path} was removed while the entry was being checked. {_PACKED_AGAIN}")
        except PluginError as error:
            problems.append(str(error))
    return Verdict(folder.name, checked, problems)


def prune(folder: Path, whole: bool) -> Pruned:
    """Remove the entry, or else only what is damaged or unfinished. A file that the store did not write stays."""
    with contextlib.suppress(Timeout), FileLock(folder / entry.LOCK, timeout=0):
        if not any(map(_is_open, entry.layer_paths(folder))):
            return _prune(folder, whole)
    return Pruned(folder.name, 0, "in use")


def _prune(folder: Path, whole: bool) -> Pruned:
    files = _store_files(folder)
    kept = set() if whole else _worth_keeping(folder, files)
    sizes = {path: path.stat().st_size for path in files if path not in kept}
    for path in sizes:
        path.unlink()
    if kept:
        return Pruned(folder.name, sum(sizes.values()), "cleaned" if sizes else "kept")
    (folder / entry.LOCK).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # it holds something of someone else's
        folder.rmdir()
    return Pruned(folder.name, sum(sizes.values()), "removed")


def _worth_keeping(folder: Path, files: list[Path]) -> set[Path]:
    """Return every sound layer and what goes with it. One whose checkpoint is gone may be the only copy."""
    layers = [path for path in files if path.suffix == entry.EXPERTS and not _is_damaged(path)]
    if not layers:
        return set()
    return {*layers, *(path.with_suffix(entry.SCORES) for path in layers), folder / entry.RECORD, folder / entry.HASHES}
