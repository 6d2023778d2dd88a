"""Loads the Vulkan runtime, and owns the native objects that it makes."""

import functools
from ctypes import c_void_p
from typing import Any

from moe_plugin.backends.vulkan import libraries
from moe_plugin.jit import loading
from moe_plugin.util import forks


@functools.cache
def runtime() -> Any:
    """Return the functions and structures of csrc/vulkan/runtime/c_api.cpp."""
    return loading.api(libraries.RUNTIME)


def shader(source: libraries.Shader) -> tuple[object, ...]:
    """Return the fields of the runtime's Shader structure."""
    code = libraries.code_of(source)
    return code, len(code)


class Handle:
    """Owns a native object, and keeps what that `needs` alive until it has been freed."""

    def __init__(self, kind: str, *arguments: object, needs: object = None) -> None:
        create = getattr(runtime(), f"moe_vulkan_create_{kind}")
        self.address = c_void_p()
        create(*arguments, self.address)
        self._as_parameter_ = self.address  # so that ctypes takes a Handle as an argument
        forks.free_with(self, _free, self.address, needs)


def _free(address: c_void_p, needs: object) -> None:
    runtime().moe_vulkan_destroy(address)
