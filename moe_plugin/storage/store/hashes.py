"""The SHA-256 of a checkpoint's files. Entries remember each, so a file is read again only if it may have changed."""

import contextlib
import fcntl
import hashlib
import os
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import RootModel

from moe_plugin.storage.layout import PAGE_BYTES
from moe_plugin.storage.store import entry
from moe_plugin.storage.store.origin import stamp_of
from moe_plugin.util.log import format_bytes, log

_READERS = 8
_SAMPLES = 8
_SECONDS_TO_WAIT = 1800  # for another process's hashes, before this one computes its own

_Remembered = RootModel[dict[str, str]]


class Hashes:
    """Finds files' hashes in a store's entries, and computes those that none has."""

    def __init__(self, store: Path) -> None:
        self._store = store
        self._known: dict[str, str] = {}  # by key, of the files that have been asked for

    def of(self, paths: Iterable[Path], folder: Path) -> dict[Path, str]:
        """Return each file's hash. They are remembered in the entry `folder`, if that can be written."""
        keys = {path: _key(path) for path in paths}
        if self._recall(keys):
            with _taking_turns(self._store):  # so that one rank reads the files for all
                self._compute(self._recall(keys))
                self._remember(folder)
        else:
            self._remember(folder)
        return {path: self._known[key] for path, key in keys.items()}

    def _recall(self, keys: dict[Path, str]) -> dict[Path, str]:
        """Look in every entry for what is not known yet, and return the files that none has."""
        wanted = set(keys.values()) - self._known.keys()
        for folder in entry.folders(self._store) if wanted else ():
            self._known |= {key: value for key, value in _remembered_in(folder).items() if key in wanted}
        return {path: key for path, key in keys.items() if key not in self._known}

    def _compute(self, keys: dict[Path, str]) -> None:
        if not keys:
            return
        size = sum(path.stat().st_size for path in keys)
        log.info("reading %s of weights for their hashes, by which the store knows them", format_bytes(size))
        with ThreadPoolExecutor(_READERS) as executor:
            self._known |= dict(zip(keys.values(), executor.map(sha256_of, keys), strict=True))

    def _remember(self, folder: Path) -> None:
        """Add the known hashes to an entry's file of them, if that can be written."""
        remembered = _remembered_in(folder)
        if not self._known.keys() <= remembered.keys():
            with contextlib.suppress(OSError):
                entry.save_note(folder / entry.HASHES, _Remembered(remembered | self._known))


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _remembered_in(folder: Path) -> dict[str, str]:
    note = entry.read_note(folder / entry.HASHES, _Remembered)
    return note.root if note else {}


def _key(path: Path) -> str:
    """Return a digest of a file's place and stamp, and of a few pages, since some file systems keep no true times."""
    key = hashlib.sha256(repr((str(path.resolve()), stamp_of(path))).encode())
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        for sample in range(_SAMPLES):
            key.update(os.pread(file.fileno(), PAGE_BYTES, size * sample // _SAMPLES))
    return key.hexdigest()


@contextlib.contextmanager
def _taking_turns(store: Path) -> Iterator[None]:
    """Hold a lock on the store's folder. It only saves work, so the wait is bounded and a refusal is no fault."""
    descriptor = os.open(store, os.O_RDONLY)
    try:
        deadline = time.monotonic() + _SECONDS_TO_WAIT
        while time.monotonic() < deadline and _is_held_by_another(descriptor):
            time.sleep(0.05)
        yield
    finally:
        os.close(descriptor)


def _is_held_by_another(descriptor: int) -> bool:
    """Try to take the lock, and return whether another process has it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
