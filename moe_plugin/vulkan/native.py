"""The runtime, and the objects that live in it."""

import ctypes
import functools
import os
import weakref
from ctypes import c_void_p

from moe_plugin.native import abi as native_abi
from moe_plugin.native import libraries as native_libraries
from moe_plugin.vulkan import abi, libraries


@functools.cache
def runtime() -> ctypes.CDLL:
    opened = native_libraries.opened(libraries.RUNTIME)
    native_abi.declare(opened, abi.SIGNATURES)
    return opened


def shader(source: libraries.Shader | None) -> abi.Shader:
    return abi.Shader(code := libraries.code_of(source), len(code)) if source else abi.Shader()


class Handle:
    """Owns a native object, and keeps what that `needs` alive until it has been freed."""

    def __init__(self, kind: str, *arguments: object, needs: object = None) -> None:
        getattr(runtime(), f"moe_vulkan_create_{kind}")(*arguments, address := c_void_p())
        self._as_parameter_ = self.address = address
        weakref.finalize(self, _free, os.getpid(), address, needs).atexit = False


def _free(process: int, address: c_void_p, needs: object) -> None:
    if os.getpid() == process:  # a forked child lacks the driver's threads
        runtime().moe_vulkan_destroy(address)
