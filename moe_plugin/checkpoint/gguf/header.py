"""Parses the header of one GGUF file, from a disk or by HTTP ranges.

The gguf package's reader needs a local file, rejects the types of forks, and builds an object for every token.
"""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

Read = Callable[[int, int], bytes]  # from one offset to another

MAGIC = b"GGUF"

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")
_FIRST_READ = 1 << 20
_FIRST_READ_OF_LATER_PART = 64 << 10  # only the first part of a split file has the vocabulary
# Several times what any model has. They bound the time and memory that a damaged header can cost.
_MOST_BYTES = 128 << 20
_MOST_STRINGS = 4_000_000
_MOST_ENTRIES = 100_000
_MOST_DIMENSIONS = 4
_LONGEST_KEPT_ARRAY = 10_000
_DEEPEST_ARRAY = 4


class HeaderError(ValueError):
    """A header cannot be read. The text follows the file's name."""


class TruncatedError(HeaderError):
    """The file is shorter than its header says."""

    def __init__(self, reason: str, remedy: str = "Download it again.") -> None:
        super().__init__(f"is truncated or damaged ({reason}). {remedy}")
        self.reason = reason


def malformed(reason: str) -> HeaderError:
    """Return the error for a header that cannot be read. The fault may be its writer's, and no download mends that."""
    return HeaderError(
        f"has a header that cannot be read ({reason}). If its checksum is the publisher's, choose another file."
    )


@dataclass(frozen=True)
class TensorEntry:
    """What a header says of one tensor."""

    name: str
    shape: tuple[int, ...]  # in torch's order, counting weights
    type_id: int
    start: int  # in the file
    available_bytes: int  # up to the next tensor or the file's end
    is_last: bool


@dataclass(frozen=True)
class Strings:
    """An array of strings, which is decoded only if it is iterated over. Most uses of a header need no vocabulary."""

    data: bytes = field(repr=False)

    def __iter__(self) -> Iterator[str]:
        position = 0
        while position < len(self.data):
            start = position + _LENGTH.size
            position = start + _LENGTH.unpack_from(self.data, position)[0]
            yield self.data[start:position].decode(errors="replace")


@dataclass(frozen=True)
class Header:
    """The metadata of one GGUF file, and the list of its tensors."""

    fields: dict[str, Any]  # in which an array of arrays, or a long one of numbers, is None
    tensors: list[TensorEntry]
    alignment: int


def read_header(read: Read, size: int, part: int = 0) -> Header:
    """Return the header of a file of that size. `part` numbers it among the parts of a split file."""
    cursor = _Cursor(read, size, _FIRST_READ_OF_LATER_PART if part else _FIRST_READ)
    magic = cursor.take(min(size, 4))
    if magic == b"vers":
        raise HeaderError("is not a GGUF file, but seems to be Git LFS's pointer to one. Run `git lfs pull`.")
    if not MAGIC.startswith(magic):
        raise HeaderError("is not a GGUF file. Give one that llama.cpp reads.")
    version, tensor_count, field_count = cursor.numbers("IQQ")
    if version and not version & 0xFFFF:
        raise HeaderError("is big-endian. Convert it with gguf-convert-endian.")
    if version not in (2, 3):
        raise HeaderError(f"is in version {version} of GGUF, and only 2 and 3 are read. Use another file.")
    if max(tensor_count, field_count) > _MOST_ENTRIES:
        raise malformed(f"it claims {tensor_count} tensors and {field_count} fields")
    fields = {cursor.text(): cursor.value() for _ in range(field_count)}
    listed = sorted(cursor.tensor() for _ in range(tensor_count))
    alignment = fields.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise malformed(f"its alignment is {alignment!r}")
    data_start = cursor.position + -cursor.position % alignment
    ends = [*(data_start + offset for offset, *_ in listed[1:]), size]
    tensors = []
    for index, (offset, name, shape, type_id) in enumerate(listed):
        if offset % alignment:
            raise malformed(f"{name} is not aligned")
        if data_start + offset > size:
            raise TruncatedError(f"it ends before {name}")
        start = data_start + offset
        is_last = index == len(listed) - 1
        tensors.append(TensorEntry(name, shape, type_id, start, ends[index] - start, is_last))
    return Header(fields, tensors, alignment)


class _Cursor:
    """Takes a header's values in turn. It reads ahead by doubling, since nothing says how long a header is."""

    def __init__(self, read: Read, size: int, first_read: int) -> None:
        self._read = read
        self._size = size
        self._buffer = bytearray()
        self._first_read = first_read
        self.position = 0
        self._strings = 0
        self._nested_arrays = 0

    def _reach(self, stop: int) -> None:
        """Extend the buffer at least to that offset."""
        held = len(self._buffer)
        if stop <= held:
            return
        if stop > self._size:
            raise TruncatedError("its header runs past its end")
        if stop > _MOST_BYTES:
            raise malformed(f"its header claims more than {_MOST_BYTES >> 20} MiB")
        self._buffer += self._read(held, min(max(stop, 2 * held, self._first_read), self._size, _MOST_BYTES))
        if len(self._buffer) < stop:
            raise HeaderError("shrank while it was read. Try again once nothing writes to it.")

    def take(self, count: int) -> bytes:
        start = self.position
        stop = start + count
        self._reach(stop)
        self.position = stop
        return bytes(self._buffer[start:stop])

    def numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self.take(struct.calcsize(f"<{codes}")))

    def text(self) -> str:
        return self.take(*self.numbers("Q")).decode(errors="replace")

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self.numbers(_code(kind))[0]
        return self._array(depth=1)

    def _array(self, depth: int) -> list[Any] | Strings | None:
        """Return an array of strings, or a short one of numbers. Skip any other, and return None."""
        kind, count = self.numbers("IQ")
        if kind == _STRING:
            start = self.position
            self._skip_strings(count)
            return Strings(bytes(self._buffer[start : self.position]))
        if kind == _ARRAY:
            self._skip_arrays(count, depth + 1)
        elif count <= _LONGEST_KEPT_ARRAY:
            return list(self.numbers(f"{count}{_code(kind)}"))
        else:
            self.position += count * struct.calcsize(_code(kind))
            self._reach(self.position)
        return None

    def _skip_arrays(self, count: int, depth: int) -> None:
        self._nested_arrays += count
        if depth > _DEEPEST_ARRAY or self._nested_arrays > _MOST_ENTRIES:
            raise malformed(f"it claims {self._nested_arrays} arrays within arrays, {depth} deep")
        for _ in range(count):
            self._array(depth)

    def _skip_strings(self, count: int) -> None:
        self._strings += count
        if self._strings > _MOST_STRINGS:
            raise malformed(f"it claims {self._strings} strings")
        # Local names make this loop over a whole vocabulary faster.
        buffer = self._buffer
        position = self.position
        length_at = _LENGTH.unpack_from
        for _ in range(count):
            if position + 8 > len(buffer):
                self._reach(position + 8)
            position += 8 + length_at(buffer, position)[0]
        self._reach(position)
        self.position = position

    def tensor(self) -> tuple[int, str, tuple[int, ...], int]:
        """Return the next tensor's offset, name, shape and type id."""
        name = self.text()
        (dimensions,) = self.numbers("I")
        if dimensions > _MOST_DIMENSIONS:
            raise malformed(f"a tensor claims {dimensions} dimensions")
        *shape, type_id, offset = self.numbers(f"{dimensions}QIQ")
        return offset, name, tuple(reversed(shape)), type_id


def _code(kind: int) -> str:
    """Return the `struct` code for one of GGUF's types of number."""
    if kind not in _NUMBERS:
        raise malformed(f"a field has the unknown type {kind}")
    return _NUMBERS[kind]
