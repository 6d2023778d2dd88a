"""The store's native side, which checks experts and moves them from disk into RAM."""

from typing import Any

from moe_plugin.jit import loading
from moe_plugin.jit.cache import COMMON_FLAGS, Library

LIBRARY = Library(
    "store", tuple(f"storage/{name}.cpp" for name in ("c_api", "expert_file", "layer_cache", "pager")), COMMON_FLAGS
)


def api() -> Any:
    return loading.api(LIBRARY)
