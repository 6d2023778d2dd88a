"""Makes a safetensors file of some of the tensors of one on Hugging Face, fetching only their bytes."""

import contextlib
import json
import os
import threading
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_plugin.checkpoint import safetensors_header
from moe_plugin.checkpoint.hub.file import HubFile

CONNECTIONS = 8
_PIECE_BYTES = 64 << 20  # one request, and the most that an interruption loses of it
_CHECKSUM = "moe-plugin crc32"  # its key in the file's metadata
_READ_BYTES = 8 << 20


def is_intact(path: Path) -> bool:
    """Return whether an excerpt is there, whole, and with the bytes that arrived.

    A file with no checksum is judged by its size alone.
    """
    try:
        header = safetensors_header.of_file(path)
        recorded = header.metadata.get(_CHECKSUM)
        return recorded is None or recorded == _checksum(path, header)
    except (OSError, safetensors_header.DamagedHeaderError):
        return False


def _checksum(path: Path, header: safetensors_header.SafetensorsHeader) -> str:
    checksum = zlib.crc32(json.dumps(header.tensors, sort_keys=True).encode())
    with path.open("rb") as file:
        file.seek(header.data_start)
        while chunk := file.read(_READ_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"


@dataclass(frozen=True)
class _Piece:
    """The bytes of one request, with their offsets in the hub's file and in the excerpt."""

    source: int
    target: int
    size: int


class Excerpt:
    """A file of some of another's tensors, which gets its name and its checksum only once it is whole.

    Until then a journal has the checksum of each piece that has arrived. The hub publishes no hash of a part of a
    file, so the checksums guard only against what happens on this machine.
    """

    def __init__(self, file: HubFile, tensors: dict[str, Any], data_start: int, path: Path) -> None:
        self._file = file
        self.path = path
        self._partial = path.with_name(f"{path.name}.partial")
        self._journal = path.with_name(f"{path.name}.journal")
        self._entries: dict[str, Any] = {}
        runs: list[list[int]] = []  # the start and stop of adjacent tensors
        position = 0
        for name, entry in tensors.items():
            start, stop = entry["data_offsets"]
            end = position + stop - start
            self._entries[name] = entry | {"data_offsets": [position, end]}
            position = end
            if runs and runs[-1][1] == start:
                runs[-1][1] = stop
            else:
                runs.append([start, stop])
        self.size = len(self._header())
        self._pieces: list[_Piece] = []
        for start, stop in runs:
            for source in range(start, stop, _PIECE_BYTES):
                self._pieces.append(_Piece(data_start + source, self.size, min(_PIECE_BYTES, stop - source)))
                self.size += self._pieces[-1].size

    def _header(self, checksum: str = "0" * 8) -> bytes:
        return safetensors_header.encode(self._entries, {"format": "pt", _CHECKSUM: checksum})

    def begin(self) -> list[_Piece]:
        """Make or reopen the partial file, and return the pieces that are still to be fetched."""
        if is_intact(self.path):
            return []
        self.path.unlink(missing_ok=True)
        self._partial.touch()
        with self._journal.open("a+", errors="replace") as journal, self._partial.open("r+b") as file:
            journal.seek(0)
            lines = set(journal.read().splitlines())
            journal.write("\n")  # after a line that was cut off
            file.write(self._header())
            file.truncate(self.size)
            noted = {line.partition(" ")[0] for line in lines}

            def has_arrived(piece: _Piece) -> bool:
                return _journal_line(piece, zlib.crc32(os.pread(file.fileno(), piece.size, piece.target))) in lines

            return [piece for piece in self._pieces if not (str(piece.target) in noted and has_arrived(piece))]

    def fetch(self, piece: _Piece, on_bytes: Callable[[int], None]) -> None:
        """Write a piece to the partial file, and note it in the journal. `on_bytes` gets each chunk's size."""
        checksum = 0
        with self._partial.open("r+b") as file:
            file.seek(piece.target)
            for chunk in self._file.stream(piece.source, piece.source + piece.size):
                file.write(chunk)
                checksum = zlib.crc32(chunk, checksum)
                on_bytes(len(chunk))
        with self._journal.open("a") as journal:
            journal.write(_journal_line(piece, checksum) + "\n")

    def finish(self) -> None:
        """Give the file its checksum and its name, once every piece has arrived."""
        if not self.path.is_file():
            checksum = _checksum(self._partial, safetensors_header.of_file(self._partial))
            with self._partial.open("r+b") as file:
                file.write(self._header(checksum))
                file.flush()
                os.fsync(file.fileno())
            self._partial.replace(self.path)
        self._journal.unlink(missing_ok=True)


def _journal_line(piece: _Piece, checksum: int) -> str:
    return f"{piece.target} {piece.source} {piece.size} {checksum}"


class Transfer:
    """Fetches what several excerpts still lack, over a few connections."""

    def __init__(self, excerpts: Sequence[Excerpt]) -> None:
        self._excerpts = excerpts
        self._work = [(excerpt, piece) for excerpt in excerpts for piece in excerpt.begin()]
        self.total_bytes = sum(piece.size for _, piece in self._work)
        self._done_bytes = 0
        self._lock = threading.Lock()
        self._has_ended = False

    def run(self, report: Callable[[int], None], seconds_between_reports: float) -> None:
        """Fetch every piece and finish the excerpts. `report` gets the number of bytes that have arrived."""
        with ThreadPoolExecutor(CONNECTIONS) as executor, contextlib.ExitStack() as stack:
            stack.callback(executor.shutdown, cancel_futures=True)
            stack.callback(setattr, self, "_has_ended", True)
            pending = {executor.submit(excerpt.fetch, piece, self._count) for excerpt, piece in self._work}
            while pending:
                done, pending = wait(pending, seconds_between_reports, return_when="FIRST_EXCEPTION")
                for future in done:
                    future.result()
                if pending:
                    report(self._done_bytes)
        for excerpt in self._excerpts:
            excerpt.finish()

    def _count(self, size: int) -> None:
        if self._has_ended:  # by a failure or an interrupt, which need not wait for the other connections' pieces
            raise InterruptedError
        with self._lock:
            self._done_bytes += size
