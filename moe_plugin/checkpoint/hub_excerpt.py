"""Makes a safetensors file of some of the tensors of one on Hugging Face, fetching only their bytes."""

import contextlib
import json
import os
import struct
import threading
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_plugin.checkpoint.hub_file import HubError, HubFile

CONNECTIONS = 8
_PIECE_BYTES = 64 << 20  # one request, and the most that an interruption loses of it
_LONGEST_HEADER = 100_000_000  # safetensors' own limit
_METADATA = "__metadata__"


def read_tensors(read: Callable[[int, int], bytes], size: int) -> tuple[dict[str, Any], int]:
    """Returns a header's entries in the order of their bytes, and where those start. They must fill the file."""
    try:
        (length,) = struct.unpack("<Q", read(0, min(8, size)))
        if length > min(size - 8, _LONGEST_HEADER):
            raise ValueError(f"a header of {length} bytes")
        entries = [(name, each) for name, each in json.loads(read(8, 8 + length)).items() if name != _METADATA]
        tensors, position = dict(sorted(entries, key=lambda entry: entry[1]["data_offsets"])), 0
        for name, each in tensors.items():
            start, stop = each["data_offsets"]
            if not (type(start) is type(stop) is int and position == start <= stop):
                raise ValueError(f"{name} is out of place")
            position = stop
        if 8 + length + position != size:
            raise ValueError("its tensors do not fill it")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, struct.error) as error:
        raise HubError(f"has a damaged safetensors file ({error}). Use another revision or mirror.") from None
    return tensors, 8 + length


@dataclass(frozen=True)
class _Piece:
    source: int
    target: int
    size: int


class Excerpt:
    """It gets its name only once it is whole. Until then a journal has the checksum of each piece that has arrived.

    The hub publishes no hash of a part of a file, so the checksums guard only against what happens on this machine.
    """

    def __init__(self, file: HubFile, tensors: dict[str, Any], base: int, path: Path) -> None:
        self._file, self.path = file, path
        self._partial, self._journal = (path.with_name(path.name + suffix) for suffix in (".partial", ".journal"))
        entries: dict[str, Any] = {_METADATA: {"format": "pt"}}
        runs: list[list[int]] = []
        position = 0
        for name, each in tensors.items():
            start, stop = each["data_offsets"]
            entries[name] = each | {"data_offsets": [position, position := position + stop - start]}
            if runs and runs[-1][1] == start:
                runs[-1][1] = stop
            else:
                runs.append([start, stop])
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header = struct.pack("<Q", len(text)) + text
        self.size, self._pieces = len(self._header), []
        for start, stop in runs:
            for source in range(start, stop, _PIECE_BYTES):
                self._pieces.append(_Piece(base + source, self.size, min(_PIECE_BYTES, stop - source)))
                self.size += self._pieces[-1].size

    def begin(self) -> list[_Piece]:
        """Returns the pieces that are still to be fetched."""
        if self.path.is_file() and self.path.stat().st_size == self.size:
            return []
        self.path.unlink(missing_ok=True)
        self._partial.touch()
        with self._journal.open("a+", errors="replace") as journal, self._partial.open("r+b") as file:
            journal.seek(0)
            lines = set(journal.read().splitlines())
            journal.write("\n")  # after a line that was cut off
            file.write(self._header)
            file.truncate(self.size)
            noted = {line.partition(" ")[0] for line in lines}

            def has_arrived(piece: _Piece) -> bool:
                return _line(piece, zlib.crc32(os.pread(file.fileno(), piece.size, piece.target))) in lines

            return [piece for piece in self._pieces if not (str(piece.target) in noted and has_arrived(piece))]

    def fetch(self, piece: _Piece, on_bytes: Callable[[int], None]) -> None:
        checksum = 0
        with self._partial.open("r+b") as file:
            file.seek(piece.target)
            for chunk in self._file.stream(piece.source, piece.source + piece.size):
                file.write(chunk)
                checksum = zlib.crc32(chunk, checksum)
                on_bytes(len(chunk))
        with self._journal.open("a") as journal:
            journal.write(_line(piece, checksum) + "\n")

    def finish(self) -> None:
        if not self.path.is_file():
            with self._partial.open("r+b") as file:
                os.fsync(file.fileno())
            self._partial.replace(self.path)
        self._journal.unlink(missing_ok=True)


def _line(piece: _Piece, checksum: int) -> str:
    return f"{piece.target} {piece.source} {piece.size} {checksum}"


class Transfer:
    """Fetches what several excerpts still lack, over a few connections."""

    def __init__(self, excerpts: Sequence[Excerpt]) -> None:
        self._excerpts, self._work = excerpts, [(each, piece) for each in excerpts for piece in each.begin()]
        self.total_bytes, self._done_bytes = sum(piece.size for _, piece in self._work), 0
        self._lock, self._has_ended = threading.Lock(), False

    def run(self, report: Callable[[int], None], seconds_between_reports: float) -> None:
        with ThreadPoolExecutor(CONNECTIONS) as executor, contextlib.ExitStack() as stack:
            stack.callback(executor.shutdown, cancel_futures=True)
            stack.callback(setattr, self, "_has_ended", True)
            pending = {executor.submit(excerpt.fetch, piece, self._count) for excerpt, piece in self._work}
            while pending:
                done, pending = wait(pending, seconds_between_reports, return_when="FIRST_EXCEPTION")
                for each in done:
                    each.result()
                if pending:
                    report(self._done_bytes)
        for excerpt in self._excerpts:
            excerpt.finish()

    def _count(self, size: int) -> None:
        if self._has_ended:  # by a failure or an interrupt, which need not wait for the other connections' pieces
            raise InterruptedError
        with self._lock:
            self._done_bytes += size
