"""Zeroed memory straight from the kernel: committed only when touched, and really given back when freed."""

import ctypes
import mmap
import platform
import weakref
from ctypes import c_int, c_long, c_size_t, c_void_p

from moe_plugin.util.errors import OutOfMemoryError

_libc = ctypes.CDLL(None)
_libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
_libc.mmap.restype = c_long
_MBIND = {"x86_64": 237, "ppc64le": 259}.get(platform.machine(), 235)  # the number of the system call
_PREFERRED = 1


class Pages:
    """A mapping of anonymous memory. It asks for huge pages and a NUMA node, which containers often refuse."""

    def __init__(self, size: int, node: int | None = None) -> None:
        self.size = size
        self.node = node
        self.address = 0
        if not size:
            return
        # Python's own mmap would be unmapped at exit, while a native thread may still be reading it.
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        if address == -1:
            raise OutOfMemoryError(
                f"the system refused {size >> 20} MiB of memory; free some, or raise this process's limit (ulimit -v)"
            )
        self.address = address
        span = c_void_p(address), c_size_t(size)
        weakref.finalize(self, _libc.munmap, *span).atexit = False
        _libc.madvise(*span, mmap.MADV_HUGEPAGE)
        if node is not None:
            mask = (1 << node).to_bytes(8 * (node // 64 + 1), "little")
            _libc.syscall(c_long(_MBIND), *span, c_long(_PREFERRED), mask, c_long(8 * len(mask) + 1), c_long(0))

    def commit(self) -> None:
        """Give every page memory of its own. Until then they all share one page of zeros."""
        ctypes.memset(self.address, 0, self.size)
