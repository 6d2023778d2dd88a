"""The runtime, and the objects that live in it."""

import functools
import os
import weakref
from ctypes import c_void_p
from typing import Any

from moe_plugin.backends.vulkan import libraries
from moe_plugin.jit import loading


@functools.cache
def runtime() -> Any:
    return loading.api(libraries.RUNTIME)


def shader(source: libraries.Shader) -> tuple[object, ...]:
    """The fields of a Shader."""
    return (code := libraries.code_of(source)), len(code)


class Handle:
    """Owns a native object, and keeps what that `needs` alive until it has been freed."""

    def __init__(self, kind: str, *arguments: object, needs: object = None) -> None:
        getattr(runtime(), f"moe_vulkan_create_{kind}")(*arguments, address := c_void_p())
        self._as_parameter_ = self.address = address
        weakref.finalize(self, _free, os.getpid(), address, needs).atexit = False


def _free(process: int, address: c_void_p, needs: object) -> None:
    if os.getpid() == process:  # a forked child lacks the driver's threads
        runtime().moe_vulkan_destroy(address)
