"""A view is a folder that an engine reads in place of a checkpoint. It is made of parts of the checkpoint's files.

Both are kept in the model's folder of the hub's cache, beside the snapshots and never in one, so no other tool finds
them:

    without-experts/parts/HASH       some tensors of one file, named by that file's hash and by theirs
    without-experts/COMMIT/VIEW/     links to such parts, and last of all an index; this is what an engine reads

Parts thus outlast a commit that changes no weight, and a draft's view shares the dense ones with the model's.
"""

import contextlib
import errno
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from moe_plugin.checkpoint.hub.excerpt import is_intact
from moe_plugin.checkpoint.weight_files import tensors_in, weight_map
from moe_plugin.util.log import log

FOLDER = "without-experts"
PARTS = "parts"
LEASE = ".lease"  # a view with this lock beside it lasts only while the lock is held
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EACCES, errno.EINVAL)
_SECONDS_TO_RESUME = 7 * 86400  # for which an interrupted fetch is kept


@dataclass(frozen=True)
class Member:
    """One file of a view: a part, or a file of the checkpoint that the cache has whole."""

    path: Path
    tensors: list[str]


@contextlib.contextmanager
def locked(root: Path, model: str) -> Iterator[None]:
    """Keep other processes from changing the views. The lock ends with its holder, whose requests have time limits."""
    root.mkdir(parents=True, exist_ok=True)
    lock = FileLock(root / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        log.info("waiting for another process, which is fetching %s", model)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def is_sound(index: Path) -> bool:
    """Return whether a view has every tensor that its index names, with the bytes that arrived."""
    files = weight_map(index)
    paths = [index.parent / name for name in set(files.values())]
    present = {tensor for path in paths for tensor in tensors_in(path)}
    return bool(files) and present == files.keys() and all(map(is_intact, paths))


def assemble(index: Path, members: dict[str, Member]) -> None:
    """Make the view that has this index, in place of any that was there."""
    view = index.parent
    view.mkdir(parents=True, exist_ok=True)
    index.unlink(missing_ok=True)
    for stale in list(view.iterdir()):
        stale.unlink()
    for name, member in members.items():
        _place(member.path, view / name)
    files = {tensor: name for name, member in members.items() for tensor in member.tensors}
    partial = index.with_suffix(".partial")
    partial.write_text(json.dumps({"metadata": {}, "weight_map": files}))
    partial.replace(index)


def _place(source: Path, target: Path) -> None:
    """Link to a file. On a drive with no links, do as the hub's client does: move what is new, and copy the rest."""
    try:
        target.symlink_to(os.path.relpath(source, target.parent))
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        if source.parent == target.parents[2] / PARTS:
            source.replace(target)
        else:
            shutil.copyfile(source, target)


def tidy(root: Path, is_wanted: Callable[[str], bool]) -> None:
    """Remove the views of commits that are not wanted, those whose lease has ended, and the parts that none has.

    It does nothing if the cache is read-only or another process is fetching, and leaves that to a later start.
    """
    if not root.is_dir():
        return
    with contextlib.suppress(OSError, Timeout), FileLock(root / "lock", timeout=0):
        for lease in list(root.glob(f"*/*{LEASE}")):
            with contextlib.suppress(Timeout), FileLock(lease, timeout=0):
                shutil.rmtree(lease.with_suffix(""), ignore_errors=True)
                lease.unlink()
        for folder in list(root.iterdir()):
            if folder.is_dir() and folder.name != PARTS and not is_wanted(folder.name):
                shutil.rmtree(folder)
        linked = {path.readlink().name for path in root.glob("*/*/*") if path.is_symlink()}
        for part in list(root.glob(f"{PARTS}/*")):
            may_resume = part.suffix and time.time() - part.stat().st_mtime < _SECONDS_TO_RESUME
            if part.name not in linked and not may_resume:
                part.unlink()
