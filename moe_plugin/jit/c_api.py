"""The ctypes form of a library's functions and structures, built from its own description: see csrc/common/c_api.h."""

import ctypes
import re
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from moe_plugin.util.errors import BuildError, OutOfMemoryError, PluginError

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int64)

# Pointers to these are to the data of tensors, which are passed by address. Those to other numbers are to results.
_ADDRESSED = ("v", "c1", "u1", "u2", "f4")


def bind(library: ctypes.CDLL) -> SimpleNamespace:
    """Each function raises PluginError in place of returning a message. A tuple will do for a nested structure."""
    library.moe_describe_api.restype = ctypes.c_char_p
    lines = [line.split() for line in library.moe_describe_api().decode().splitlines()]
    structures: dict[str, Any] = {}
    for name, key, size, names, *fields in (line[1:] for line in lines if line[0] == "struct"):
        offsets, types = zip(*(field.split(":") for field in fields), strict=True)
        members = [(each, _ctype(type, structures, True)) for each, type in zip(names.split(","), types, strict=True)]
        structures[key] = made = type(name, (ctypes.Structure,), {"__slots__": (), "_fields_": members})
        if [ctypes.sizeof(made), *(getattr(made, each).offset for each, _ in members)] != [*map(int, (size, *offsets))]:
            raise BuildError(
                f"the compiler lays out {name} in a way of its own. Build without flags that pack structs."
            )
    functions = {line[1]: library[line[1]] for line in lines if line[0] == "function"}
    for name, *types in (line[1:] for line in lines if line[0] == "function"):
        functions[name].argtypes = [_ctype(type, structures, False) for type in types]
        functions[name].restype, functions[name].errcheck = ctypes.c_char_p, _raise_if_failed  # type: ignore[assignment]
    return SimpleNamespace(**functions, **{made.__name__: made for made in structures.values()})


def _ctype(name: str, structures: dict[str, Any], is_field: bool) -> Any:
    if array := re.fullmatch(r"(\d+)x(.*)", name):
        return _ctype(array[2], structures, is_field) * int(array[1])
    if not name.startswith("*"):
        return structures.get(name) or (ctypes.c_char if name == "c1" else np.ctypeslib.as_ctypes_type(name))
    if is_field and name in ("*c1", "*u1"):
        return ctypes.c_char_p  # which takes bytes too
    is_opaque = name[1:] in _ADDRESSED or (name.startswith("*@") and name[1:] not in structures)
    return ctypes.c_void_p if is_opaque else ctypes.POINTER(_ctype(name[1:], structures, is_field))


def _raise_if_failed(message: bytes | None, *_: object) -> None:
    if message is None:
        return
    if message == b"std::bad_alloc":
        raise OutOfMemoryError("the system refused memory; free some, or raise this process's limit (ulimit -v)")
    is_out_of_memory = b" MiB of memory; " in message or b" MiB: out of memory" in message  # of RAM, or of a GPU
    raise (OutOfMemoryError if is_out_of_memory else PluginError)(message.decode())


def matrix(tensor: torch.Tensor) -> tuple[int, ...]:
    """The fields of a Matrix. The caller keeps the tensor alive."""
    return tensor.data_ptr(), DTYPES.index(tensor.dtype), *tensor.stride()
