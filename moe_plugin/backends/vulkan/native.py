"""The runtime, and the objects that live in it."""

import functools
from ctypes import c_void_p
from typing import Any

from moe_plugin.backends.vulkan import libraries
from moe_plugin.jit import loading
from moe_plugin.util import forks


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
        forks.free_with(self, _free, address, needs)


def _free(address: c_void_p, needs: object) -> None:
    runtime().moe_vulkan_destroy(address)
