"""Finds back ends by name. Each is a folder here, whose `backend.BACKEND` is imported when it is first asked for."""

import importlib
import re
from collections.abc import Sequence
from pathlib import Path

from moe_plugin.backends.base import Backend
from moe_plugin.backends.engine_gpu import EngineGpu
from moe_plugin.util.checks import listed

NAMES = tuple(sorted(path.parent.name for path in Path(__file__).parent.glob("*/backend.py")))
HOST = "cpu"
ENGINES_GPU = "cuda"  # the one that shares its device, its memory and its graphs with an engine
GPUS = tuple(name for name in NAMES if name != HOST)


def backend_class(device: str) -> type[Backend]:
    """Return the class of a device's back end. The name may have an index."""
    return importlib.import_module(f"{__package__}.{device.partition(':')[0]}.backend").BACKEND


def engine_gpu_class() -> type[EngineGpu]:
    """Return the class of the back end that shares its GPU with an engine."""
    found = backend_class(ENGINES_GPU)
    assert issubclass(found, EngineGpu)
    return found


def open_backend(argument: str, device: object, gpus: Sequence[str] = GPUS) -> Backend:
    """Return the back end of a device such as `cuda:1`. An error names the value as `argument`."""
    match = re.fullmatch(rf"{HOST}|(?:{'|'.join(gpus)})(?::(\d+))?", str(device))
    if not match:
        choices = [HOST, *(f"{name}{index}" for name in gpus for index in ("", ":N"))]
        raise ValueError(f"{argument}: expected {listed(choices)}, got {device!r}")
    return backend_class(match[0]).open(int(match[1]) if match[1] else None)
