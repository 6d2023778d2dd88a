"""What experts were packed from: the contents of its files, and the place where those were seen."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from pydantic import BaseModel

# A file's size, time of modification and time of change. The system sets the last, so it shows even a change that
# keeps the other two.
Stamp = tuple[int, int, int]


def stamp_of(path: Path | str) -> Stamp | None:
    with contextlib.suppress(OSError):  # a file that is gone has none
        status = Path(path).stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


class Origin(BaseModel, frozen=True):
    """A place where a checkpoint was seen, with the stamps that tell whether it has been written to since.

    A snapshot in the hub's cache has its commit in its path. Its files need stamps only if they were edited.
    """

    path: str  # of the checkpoint's folder, or of a GGUF file's first part
    stamps: dict[str, Stamp]

    @classmethod
    def of(cls, path: Path | str, files: Iterable[Path | str]) -> Self:
        """Return the origin with the present stamps of those files that exist."""
        stamps = {}
        for file in files:
            stamp = stamp_of(file)
            if stamp:
                stamps[str(file)] = stamp
        return cls(path=str(path), stamps=stamps)

    def is_unchanged(self) -> bool:
        return self == self.of(self.path, self.stamps)


class FileHash(BaseModel, frozen=True):
    """What identifies the bytes of one of a checkpoint's files."""

    size: int
    sha256: str | None  # unknown for a file that was never here, on a mirror that makes up its ETags
    etag: str | None = None  # only if it is such a made-up one

    def is_same_file(self, other: "FileHash") -> bool:
        if self.sha256 and other.sha256:
            return self.sha256 == other.sha256
        return self.etag is not None and (self.etag, self.size) == (other.etag, other.size)


class Contents(BaseModel, frozen=True):
    """What a checkpoint is known by, wherever it lies and whatever its commit."""

    files: dict[str, FileHash]  # of those that hold routed experts, by name
    indexes: dict[str, str] = {}  # by stem, a digest of the file that each expert is assigned to
