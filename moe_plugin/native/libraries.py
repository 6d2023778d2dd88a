"""Which libraries there are: one runtime, one for each tier, and one for each codec on each tier.

Only the runtime is linked to torch, and only the others use instructions beyond the baseline, so no such instruction
can run before the CPU has been checked.
"""

import ctypes
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from moe_plugin.errors import BuildError
from moe_plugin.formats import Codec
from moe_plugin.machine.tiers import Tier
from moe_plugin.native import abi, cache, toolchain
from moe_plugin.native.cache import Library
from moe_plugin.native.preludes import Prelude

# Without contraction, an operation rounds the same way in every kernel that it is inlined into.
COMMON_FLAGS = ("-std=c++20", "-O3", "-ffp-contract=off", "-fvisibility=hidden", "-pthread")

RUNTIME_SOURCES = tuple(
    f"cpu/runtime/{name}.cpp" for name in ("forward", "layer", "pages", "pool", "process", "team", "topology")
)
RUNTIME = Library(
    "runtime",
    ("bindings/torch_op.cpp", "bindings/c_api.cpp", *RUNTIME_SOURCES),
    (*COMMON_FLAGS, toolchain.TORCH_TARGET_FLAG),
)

_loaded: dict[Library, ctypes.CDLL] = {}
_loading = threading.RLock()


def _tier_flags(tier: Tier) -> tuple[str, ...]:
    return (*COMMON_FLAGS, *tier.flags, "-include", f"cpu/isa/{tier.name}.h")


def tier_library(tier: Tier) -> Library:
    return Library(tier.name, ("cpu/tier_library.cpp",), _tier_flags(tier))


def codec_library(tier: Tier, codec: Codec) -> Library:
    flags = (*_tier_flags(tier), "-include", f"formats/{codec.header}", f"-DMOE_CODEC={codec.struct}")
    prelude = Prelude(f"cpu/isa/{tier.name}.h", (*COMMON_FLAGS, *tier.flags))
    return Library(f"{tier.name}_{codec.struct}", ("cpu/codec_library.cpp",), flags, prelude=prelude)


def needed_for(tier: Tier, codecs: Iterable[Codec]) -> list[Library]:
    return [RUNTIME, tier_library(tier), *(codec_library(tier, codec) for codec in codecs)]


def load(libraries: Sequence[Library]) -> None:
    with _loading:
        if missing := [library for library in dict.fromkeys(libraries) if library not in _loaded]:
            toolchain.check_torch()
            for library, path in zip(missing, cache.provide(missing), strict=True):
                _loaded[library] = _open(library, path)


def _open(library: Library, path: Path) -> ctypes.CDLL:
    try:
        opened = ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(
            f"cannot load {path} ({error}). Delete it, or set {cache.CACHE_VARIABLE} to a folder that allows execution."
        ) from error
    if library == RUNTIME:
        abi.declare(opened)
        torch.library.register_fake("moe_plugin::experts", lambda x, *_: x.new_empty(x.shape))
    return opened


def opened(library: Library) -> ctypes.CDLL:
    load([library])
    return _loaded[library]


def runtime() -> ctypes.CDLL:
    return opened(RUNTIME)


def kernel_table(library: Library) -> int:
    """The address of a tier's or a codec's table of functions."""
    return ctypes.addressof(ctypes.c_char.in_dll(opened(library), "moe_kernels"))
