"""scripts/test-cuda preloads a sanitizer into Python and names it in SANITIZER. Native code is then built for it."""

import ctypes
import dataclasses
import os

from moe_plugin.backends.native import libraries
from moe_plugin.storage.store import native

_NAME = os.environ.pop("SANITIZER", None)
SANITIZING = {
    None: (),
    # A GPU faults on a misaligned load. Guarding every vector on the stack would take ten times as long.
    "address": (
        *("-O1", "-fsanitize=address,alignment,shift,integer-divide-by-zero", "-fno-sanitize-recover=all"),
        *("--param=asan-stack=0", "-fno-sanitize-address-use-after-scope"),
    ),
    # Fibers would confuse its record of calls.
    "thread": ("-O1", "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"),
}[_NAME]

if _NAME:
    assert hasattr(ctypes.CDLL(None), f"__{_NAME[0]}san_init"), "the sanitizer is not loaded"
    del os.environ["LD_PRELOAD"]  # or compilers would run under it
    native.LIBRARY = dataclasses.replace(native.LIBRARY, flags=(*native.LIBRARY.flags, *SANITIZING))
if _NAME == "thread":  # it must see the CPU's side of the hand-off too
    libraries.COMMON_FLAGS = (*libraries.COMMON_FLAGS, *SANITIZING)
    libraries.RUNTIME = dataclasses.replace(libraries.RUNTIME, flags=(*libraries.RUNTIME.flags, *SANITIZING))
