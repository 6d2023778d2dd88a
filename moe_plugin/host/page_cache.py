"""Takes files out of the page cache when a NUMA node is short of free memory.

Linux would rather put a page on another node than evict a cached file from the preferred one. So a checkpoint that
has just been read would push the last layers' slices away from their threads.
"""

import contextlib
import ctypes
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from moe_plugin.host import system_files

_MADV_PAGEOUT = 21
_RESERVE = 0.02  # of a node's memory, for the kernel's own reserve and for what else is allocated meanwhile


def crowds_a_node(needed: Mapping[int, int], root: Path = Path("/")) -> bool:
    """Return whether one of these nodes lacks that many free bytes, and holds cached files."""
    for node, size in needed.items():
        text = system_files.read(root / f"sys/devices/system/node/node{node}/meminfo")
        sizes = {name: int(kib) << 10 for name, kib in re.findall(r"(\S+): +(\d+) kB", text)}
        cached = sizes.get("Active(file)", 0) + sizes.get("Inactive(file)", 0)
        reserve = _RESERVE * sizes.get("MemTotal", 0)
        if cached > reserve and sizes["MemFree"] < size + reserve:
            return True
    return False


def evict(files: Iterable[Path]) -> None:
    """Drop what the system will of these files' cached pages. Whatever is needed again is read again."""
    paths = {os.fsencode(path.resolve()) for path in files}
    _page_out_mappings(paths)
    for path in paths:
        with contextlib.suppress(OSError):  # it costs only speed
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            finally:
                os.close(descriptor)


def _page_out_mappings(paths: set[bytes]) -> None:
    """Evict the pages that this process has mapped, which `fadvise` passes over.

    MADV_PAGEOUT needs the file's owner, or the right to write it. But unlike MADV_DONTNEED it loses nothing, even if
    the engine has written to a private mapping, or another thread has reused the addresses meanwhile.
    """
    madvise = ctypes.CDLL(None).madvise
    for line in Path("/proc/self/maps").read_bytes().split(b"\n"):
        fields = line.split(maxsplit=5)
        if len(fields) == 6 and fields[5] in paths:
            start, end = (int(address, 16) for address in fields[0].split(b"-"))
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_PAGEOUT)
