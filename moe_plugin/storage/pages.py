"""Zeroed memory straight from the kernel: committed only when touched, and really given back when freed."""

import ctypes
import mmap
import platform
import weakref
from ctypes import c_int, c_long, c_size_t, c_void_p

from moe_plugin.util.errors import OutOfMemoryError

_libc = ctypes.CDLL(None)
_libc.mmap.argtypes, _libc.mmap.restype = (c_void_p, c_size_t, c_int, c_int, c_int, c_long), c_long
_MBIND, _PREFERRED = {"x86_64": 237, "ppc64le": 259}.get(platform.machine(), 235), 1


class Pages:
    """It asks for huge pages and for a NUMA node. Both are only hints, which containers often refuse."""

    def __init__(self, size: int, node: int | None = None) -> None:
        self.size, self.address = size, 0
        if not size:
            return
        # Python's own mmap would be unmapped at exit, while a native thread may still be reading it.
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        if (address := _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)) == -1:
            raise OutOfMemoryError(
                f"the system refused {size >> 20} MiB of memory; free some, or raise this process's limit (ulimit -v)"
            )
        self.address, span = address, (c_void_p(address), c_size_t(size))
        weakref.finalize(self, _libc.munmap, *span).atexit = False
        _libc.madvise(*span, mmap.MADV_HUGEPAGE)
        if node is not None:
            mask = (1 << node).to_bytes(8 * (node // 64 + 1), "little")
            _libc.syscall(c_long(_MBIND), *span, c_long(_PREFERRED), mask, c_long(8 * len(mask) + 1), c_long(0))

    def commit(self) -> None:
        """Until they are written, all pages are one shared page of zeros, which is too quick to read."""
        ctypes.memset(self.address, 0, self.size)
