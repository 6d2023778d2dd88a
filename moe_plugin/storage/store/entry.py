"""An entry is a folder of a store, with one rank's share of one checkpoint.

It has each layer's experts and scores, a record, the hashes of the checkpoint's files, and a lock.
"""

import contextlib
import errno
import hashlib
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
from filelock import FileLock, Timeout
from pydantic import BaseModel

from moe_plugin.storage.store import layer_file
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import format_bytes
from moe_plugin.util.paths import nearest_existing

EXPERTS = ".experts"
SCORES = ".scores"
LOCK = "moe-plugin.lock"
RECORD = "record"
HASHES = "hashes"
_LAYER_FILE = re.compile(rf"layer[\d_-]*{EXPERTS}")
NAME = re.compile(r"[\w.-]*-[0-9a-f]{16}")
_LOCK_SECONDS = 1800
_LOCK_ATTEMPTS = 10

Note = TypeVar("Note", bound=BaseModel)


def digest(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]


def entry_folder(store: Path, title: str, key: object) -> Path:
    """Return an entry's path, which is named by a title for people and a digest of the key."""
    safe_title = re.sub(r"[^A-Za-z0-9._]+", "-", title)[:80].strip(".-") or "model"
    return store / f"{safe_title}-{digest(key)}"


def folders(store: Path) -> list[Path]:
    """Return the folders of a store that are named as entries are, less those that another user keeps private."""
    named = (path for path in sorted(store.iterdir()) if NAME.fullmatch(path.name) and not path.is_symlink())
    return [path for path in named if path.is_dir() and os.access(path, os.R_OK | os.X_OK)]


def layer_paths(folder: Path) -> list[Path]:
    with contextlib.suppress(FileNotFoundError):  # the entry has just been removed
        return [path for path in sorted(folder.iterdir()) if _LAYER_FILE.fullmatch(path.name)]
    return []


def descriptions(folder: Path) -> dict[str, layer_file.Description]:
    """Return the description of each of an entry's layers that can be read, by its file's name."""
    found = {}
    for path in layer_paths(folder):
        with contextlib.suppress(layer_file.UnusableError, OSError):
            found[path.name] = layer_file.LayerFile(path).description
    return found


def possible_copies(layers: dict[str, layer_file.Description]) -> set[str]:
    """Return the layers that have the same bytes as another. If they have no labels, either may be misnamed.

    If every layer is the same, as made-up ones are, none is taken for a copy.
    """
    counts = Counter(layer.checksums for layer in layers.values())
    return {name for name, layer in layers.items() if len(counts) > 1 and counts[layer.checksums] > 1}


def free_bytes(folder: Path) -> int:
    """Return the free space on the drive that has the folder, or will have it."""
    return shutil.disk_usage(nearest_existing(folder)).free


def require_room(store: Path, needed: int) -> None:
    """Raise unless the store's drive has that many bytes free."""
    free = free_bytes(store)
    if needed > free:
        raise PluginError(
            f"moe-plugin: --moe-store {store} needs {format_bytes(needed)} more, but its drive has "
            f"{format_bytes(free)} free. Free some, or choose another drive. "
            "`moe-plugin store list` shows what the store has, and `prune` removes the entries that you name."
        )


@contextlib.contextmanager
def explaining_failures(store: Path) -> Iterator[None]:
    """Turn a lock's timeout or an OSError into a PluginError that gives the cause and the remedy."""
    try:
        yield
    except Timeout as error:
        raise PluginError(
            f"moe-plugin: another process has held {error.lock_file} for {_LOCK_SECONDS} s. "
            "End it, or choose another folder for --moe-store."
        ) from error
    except OSError as error:
        remedy = (
            "Free some space, as `moe-plugin store prune` may, and start again: finished layers are kept."
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            else "Choose a folder that this user can write to."
        )
        raise PluginError(f"moe-plugin: cannot write to --moe-store {store} ({error.strerror}). {remedy}") from error


@contextlib.contextmanager
def writing(folder: Path, mode: int = 0o777) -> Iterator[None]:
    """Make the folder if need be, with that mode, and hold its lock.

    Writers take turns, under a lock that ends with its holder. So any partial file is one that was abandoned.
    """
    with explaining_failures(folder.parent):
        lock = _lock(folder, mode)
        try:
            for abandoned in folder.glob(f"*{EXPERTS}.*{layer_file.PARTIAL}"):
                abandoned.unlink(missing_ok=True)
            yield
        finally:
            lock.release()


def _lock(folder: Path, mode: int) -> FileLock:
    """Take an entry's lock. Its last holder may have removed an entry that was empty, which is then made again."""
    lock = FileLock(folder / LOCK, timeout=_LOCK_SECONDS)
    for _ in range(_LOCK_ATTEMPTS):
        with contextlib.suppress(FileNotFoundError, FileExistsError):
            folder.mkdir(mode, parents=True, exist_ok=True)
            lock.acquire()
            if (folder / LOCK).exists():
                return lock
            lock.release()
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(folder))


def read_note(path: Path, kind: type[Note]) -> Note | None:
    """Return what `save_note` wrote, or None if it is missing or damaged."""
    with contextlib.suppress(OSError, ValueError):
        checksum, _, text = path.read_bytes().removeprefix(layer_file.MAGIC).partition(b"\n")
        if checksum == hashlib.sha256(text).hexdigest().encode():
            return kind.model_validate_json(text)
    return None


def save_note(path: Path, note: BaseModel) -> None:
    """Write a small file of an entry, as JSON after its checksum."""
    text = note.model_dump_json().encode()
    with layer_file.replacing(path) as file:
        file.write(hashlib.sha256(text).hexdigest().encode() + b"\n" + text)
        file.flush()
        os.fsync(file.fileno())


def read_scores(file: layer_file.LayerFile) -> np.ndarray:
    """Return how busy each of a layer's experts was in earlier runs.

    Scores only choose what is read first, so any that are missing or damaged count as zeros.
    """
    with contextlib.suppress(OSError, ValueError):
        scores = np.fromfile(file.path.with_suffix(SCORES), np.float32, file.experts, offset=len(layer_file.MAGIC))
        if len(scores) == file.experts and np.all((scores >= 0) & (scores < 1e6)):
            return scores
    return np.zeros(file.experts, np.float32)


def save_scores(file: layer_file.LayerFile, scores: np.ndarray) -> None:
    with layer_file.replacing(file.path.with_suffix(SCORES)) as saved:
        saved.write(scores.tobytes())
