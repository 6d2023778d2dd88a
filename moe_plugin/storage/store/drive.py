"""What a store's folder is on: whether that is a drive at all, and how fast it reads."""

import mmap
import os
import random
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from moe_plugin.storage.store.layer_file import use_direct_reads
from moe_plugin.storage.store.pager import PIECE_BYTES, READERS
from moe_plugin.util.paths import nearest_existing

_SAMPLE_BYTES = 256 << 20
_IN_RAM = ("tmpfs", "ramfs", "devtmpfs")


def is_in_ram(folder: Path) -> bool:
    """Return whether files in a folder, which need not exist yet, take RAM that the system cannot reclaim."""
    device = nearest_existing(folder).stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        mount, _, file_system = line.partition(" - ")
        if mount.split()[2] == number:
            return file_system.split()[0] in _IN_RAM
    return False


def read_rate(pieces: Sequence[tuple[int, int]], piece_bytes: int = PIECE_BYTES, threads: int = READERS) -> float:
    """Return the bytes a second at which these pieces are read. Each is a file's descriptor and an offset."""
    buffers = [mmap.mmap(-1, piece_bytes, mmap.MAP_PRIVATE) for _ in range(threads)]
    for buffer in buffers:
        buffer.write(bytes(piece_bytes))
    unread = iter(pieces)  # shared by the threads

    def read_into(buffer: mmap.mmap) -> int:
        return sum(os.preadv(descriptor, [buffer], offset) for descriptor, offset in unread)

    with ThreadPoolExecutor(threads) as executor:
        start = time.perf_counter()
        read = sum(executor.map(read_into, buffers))
        return read / (time.perf_counter() - start)


def gb_per_s(folder: Path) -> float:
    """Return how fast a folder's drive reads, by writing a file with no name and reading it in a random order."""
    with tempfile.TemporaryFile(dir=nearest_existing(folder), buffering=0) as file:
        offsets = list(range(0, _SAMPLE_BYTES, PIECE_BYTES))
        noise = random.randbytes(PIECE_BYTES)
        file.writelines(noise for _ in offsets)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        use_direct_reads(file.fileno())
        return read_rate([(file.fileno(), at) for at in random.sample(offsets, len(offsets))]) / 1e9
