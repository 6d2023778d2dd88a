"""The header of a safetensors file, wherever its bytes come from."""

import json
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_LONGEST_HEADER = 100_000_000  # safetensors' own limit
_METADATA = "__metadata__"


class DamagedHeaderError(Exception):
    """A header is malformed, or does not fit its file's size. The text says how."""


@dataclass(frozen=True)
class SafetensorsHeader:
    """What a file says before its tensors' bytes."""

    tensors: dict[str, Any]  # in the order of their bytes
    data_start: int  # in the file; the tensors' offsets count from here
    metadata: dict[str, Any]


def parse(read: Callable[[int, int], bytes], size: int) -> SafetensorsHeader:
    """Return the header of a file of that size, whose tensors must fill it. `read` takes a start and a stop."""
    try:
        (length,) = struct.unpack("<Q", read(0, min(8, size)))
        if length > min(size - 8, _LONGEST_HEADER):
            raise ValueError(f"a header of {length} bytes")
        entries = json.loads(read(8, 8 + length))
        metadata = dict(entries.pop(_METADATA, None) or {})
        tensors = dict(sorted(entries.items(), key=lambda entry: entry[1]["data_offsets"]))
        position = 0
        for name, tensor in tensors.items():
            start, stop = tensor["data_offsets"]
            if not (type(start) is type(stop) is int and position == start <= stop):
                raise ValueError(f"{name} is out of place")
            position = stop
        if 8 + length + position != size:
            raise ValueError("its tensors do not fill it")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, struct.error) as error:
        raise DamagedHeaderError(str(error)) from None
    return SafetensorsHeader(tensors, 8 + length, metadata)


def of_file(path: Path) -> SafetensorsHeader:
    with path.open("rb") as file:
        return parse(lambda start, stop: os.pread(file.fileno(), stop - start, start), path.stat().st_size)


def encode(tensors: dict[str, Any], metadata: dict[str, str]) -> bytes:
    """Return all that a file has before its tensors' bytes."""
    text = json.dumps({_METADATA: metadata, **tensors}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text
