"""An entry is a folder of a store, with one rank's share of one checkpoint: two files for each layer, and a lock."""

import contextlib
import errno
import hashlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from moe_plugin.storage import layer_file
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import format_bytes

EXPERTS, SCORES, LOCK = ".experts", ".scores", "moe-plugin.lock"
NAME = re.compile(r"[\w.-]*-[0-9a-f]{16}")
_LOCK_SECONDS = 1800


def digest(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]


def entry_folder(store: Path, title: str, key: object) -> Path:
    return store / f"{re.sub(r'[^A-Za-z0-9._]+', '-', title)[:80].strip('.-') or 'model'}-{digest(key)}"


def free_bytes(folder: Path) -> int:
    """On the drive that has the folder, or will have it."""
    return shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free


def require_room(store: Path, needed: int) -> None:
    if needed > (free := free_bytes(store)):
        raise PluginError(
            f"moe-plugin: --moe-store {store} needs {format_bytes(needed)} more, but its drive has "
            f"{format_bytes(free)} free. Free some, as `moe-plugin store prune` may, or choose another drive."
        )


@contextlib.contextmanager
def explaining_failures(store: Path) -> Iterator[None]:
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
def writing(folder: Path) -> Iterator[None]:
    """Writers take turns, under a lock that ends with its holder. So any partial file is one that was abandoned."""
    with explaining_failures(folder.parent):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / LOCK, timeout=_LOCK_SECONDS):
            for abandoned in folder.glob(f"*{EXPERTS}.*{layer_file.PARTIAL}"):
                abandoned.unlink(missing_ok=True)
            yield


def read_scores(file: layer_file.LayerFile) -> np.ndarray:
    """Scores only choose what is read first, so any that are missing or damaged count as zeros."""
    with contextlib.suppress(OSError, ValueError):
        scores = np.fromfile(file.path.with_suffix(SCORES), np.float32, file.experts, offset=len(layer_file.MAGIC))
        if len(scores) == file.experts and np.all((scores >= 0) & (scores < 1e6)):
            return scores
    return np.zeros(file.experts, np.float32)


def save_scores(file: layer_file.LayerFile, scores: np.ndarray) -> None:
    with layer_file.replacing(file.path.with_suffix(SCORES)) as saved:
        saved.write(scores.tobytes())
