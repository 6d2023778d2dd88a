"""Tells whether a checkpoint is still the one that experts were packed from, without reading it."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from pydantic import BaseModel


class Origin(BaseModel, frozen=True):
    """A file's time of change is set by the system, so it shows even a change that keeps the size and the date.

    A snapshot in the hub's cache has its commit in its path. Of its files, only those that were edited need stamps.
    """

    path: str  # of the checkpoint's folder, or of a GGUF file's first part
    stamps: dict[str, tuple[int, int, int]]  # each file's size, time of modification and time of change

    @classmethod
    def of(cls, path: Path | str, files: Iterable[Path | str]) -> Self:
        stamps = {}
        for file in files:
            with contextlib.suppress(OSError):  # a file that is gone has no stamp
                status = Path(file).stat()
                stamps[str(file)] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return cls(path=str(path), stamps=stamps)

    def is_unchanged(self) -> bool:
        return self == self.of(self.path, self.stamps)

    def holds_for(self, now: "Origin") -> bool:
        """It may have more stamps than are needed, as have the snapshots in stores from release 0.1."""
        return self.path == now.path and now.stamps.items() <= self.stamps.items() and self.is_unchanged()
