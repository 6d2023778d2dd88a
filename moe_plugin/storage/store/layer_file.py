"""One layer's packed experts in a file.

It is a page that starts with MAGIC, a record for each expert, and a trailer: the Description as JSON, its SHA-256, and
its length in eight bytes. A record is an expert as one slice, padded to whole pages for direct I/O.
"""

import contextlib
import ctypes
import errno
import fcntl
import hashlib
import os
import uuid
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Self

import torch
from pydantic import BaseModel, ValidationError

from moe_plugin.core.formats import FORMATS
from moe_plugin.core.weight import Encoding
from moe_plugin.storage.layout import PAGE_BYTES
from moe_plugin.storage.store import native
from moe_plugin.storage.store.origin import Contents, Origin

MAGIC = b"moe-plugin packed experts\n"
# Raise it whenever the same checkpoint would give other bytes: for a change to this file's layout, to a codec's packing
# or to a dialect. Layers of any other version are packed again, so those of a release then need a migration.
LAYOUT_VERSION = 2
PARTIAL = ".partial"
_HASH_BYTES = 32
_LENGTH_BYTES = 8
_MOST_DESCRIPTION_BYTES = 64 << 20
_READ_ATTEMPTS = 3  # before a trailer counts as damaged


class StoredProjection(BaseModel, frozen=True):
    """A projection's `Encoding`, in a form that JSON can hold."""

    format: str
    block: tuple[int, int] | None
    scale_dtype: str | None
    has_zero_point: bool
    has_bias: bool

    @classmethod
    def of(cls, encoding: Encoding) -> Self:
        return cls(
            format=encoding.format.name,
            block=encoding.block,
            scale_dtype=str(encoding.scale_dtype).removeprefix("torch.") if encoding.scale_dtype else None,
            has_zero_point=encoding.has_zero_point,
            has_bias=encoding.has_bias,
        )

    def encoding(self) -> Encoding:
        scale_dtype = getattr(torch, self.scale_dtype) if self.scale_dtype else None
        return Encoding(FORMATS[self.format], self.block, scale_dtype, self.has_zero_point, self.has_bias)


class Label(BaseModel, frozen=True):
    """Which layer of which checkpoint a file is. It prevents mix-ups, and can replace the entry's lost record."""

    name: str  # of the file
    share: str  # as in the record
    contents: Contents
    layers: tuple[str, ...]  # the names of all the files that its writer needed


class Description(BaseModel, frozen=True):
    """A file's trailer: what was packed, from where, and each expert's checksum."""

    layout_version: int
    model: str  # this and `share` are text for people
    share: str
    origin: Origin
    recipe: str  # a digest of all else that decides the bytes
    rounded_to: str | None  # the engine's type, if the checkpoint is in fp32
    projections: tuple[StoredProjection | None, ...]
    record_bytes: int
    checksums: tuple[int, ...] = ()  # by expert
    label: Label | None = None  # release 0.1.0 wrote none

    def encodings(self) -> list[Encoding | None]:
        return [stored.encoding() if stored else None for stored in self.projections]


class UnusableError(Exception):
    """A layer's file cannot be used. The message says why, in words that can follow "it"."""


class DamagedError(UnusableError):
    """The file is of no use to any release."""

    def __init__(self) -> None:
        super().__init__("is truncated or damaged")


class LayerFile:
    """An open file, which stays readable whatever happens to its name. `prune` leaves it alone meanwhile."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        self.description = _read_description_with_retries(self.descriptor)
        self.experts = len(self.description.checksums)
        self.record_bytes = self.description.record_bytes
        self.nbytes = self.experts * self.record_bytes
        with contextlib.suppress(OSError):  # of a file system with no locks
            fcntl.flock(self.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        self.is_direct = use_direct_reads(self.descriptor)


def use_direct_reads(descriptor: int) -> bool:
    """Switch a file to direct I/O, and return whether that works. If not, reads use the page cache."""
    buffer = ctypes.create_string_buffer(2 * PAGE_BYTES)
    page = memoryview(buffer)[-ctypes.addressof(buffer) % PAGE_BYTES :][:PAGE_BYTES]
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        os.preadv(descriptor, [page], PAGE_BYTES)  # some take the flag, and then refuse every read
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
        return False
    return True


def _read_description_with_retries(descriptor: int) -> Description:
    """Return the description, after several reads if need be, since one garbled read must not cost a sound file."""
    for _ in range(_READ_ATTEMPTS - 1):
        with contextlib.suppress(DamagedError):
            return _read_description(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    return _read_description(descriptor)


def _read_description(descriptor: int) -> Description:
    """Return the description in a file's trailer, or raise UnusableError."""
    end = os.fstat(descriptor).st_size - _LENGTH_BYTES
    if end < PAGE_BYTES or os.pread(descriptor, len(MAGIC), 0) != MAGIC:
        raise DamagedError
    length = int.from_bytes(os.pread(descriptor, _LENGTH_BYTES, end), "little")
    start = end - _HASH_BYTES - length
    if length > _MOST_DESCRIPTION_BYTES or start < PAGE_BYTES:
        raise DamagedError
    text = os.pread(descriptor, length, start)
    if hashlib.sha256(text).digest() != os.pread(descriptor, _HASH_BYTES, start + length):
        raise DamagedError
    try:
        description = Description.model_validate_json(text)
    except ValidationError:
        description = None
    if description is None or description.layout_version != LAYOUT_VERSION:
        raise UnusableError("was written by a release with another layout")
    if start != PAGE_BYTES + len(description.checksums) * description.record_bytes:
        raise DamagedError
    return description


def write(path: Path, description: Description, records: Iterable[int]) -> None:
    """Write a layer's file, and add the checksums to its description. `records` yields each expert's address."""
    checksums = []
    size = description.record_bytes
    with replacing(path) as file:
        file.write(bytes(PAGE_BYTES - len(MAGIC)))
        for address in records:
            checksum = ctypes.c_uint64()
            native.api().moe_store_checksum(address, size, checksum)
            checksums.append(checksum.value)
            file.write((ctypes.c_char * size).from_address(address))
        text = description.model_copy(update={"checksums": tuple(checksums)}).model_dump_json().encode()
        file.write(text + hashlib.sha256(text).digest() + len(text).to_bytes(_LENGTH_BYTES, "little"))
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    """Make the names in a folder outlast a power cut, where its file system can."""
    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):
        os.fsync(descriptor)
    os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that starts with MAGIC, is as private as its folder, and gets its name only once it is whole."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}{PARTIAL}")
    mode = path.parent.stat().st_mode & 0o666
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(MAGIC)
            yield file
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
