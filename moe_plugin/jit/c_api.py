"""The ctypes form of a library's functions, structures and constants, as csrc/common/c_api.h describes them."""

import ctypes
import re
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from moe_plugin.util.errors import BuildError, OutOfMemoryError, PluginError

# Pointers to these are to the data of tensors, which are passed by address. Those to other numbers are to results.
_ADDRESSED = ("v", "c1", "u1", "u2", "f4")


def bind(library: ctypes.CDLL) -> SimpleNamespace:
    """Return the library's functions, structures and tables of constants, by name.

    Each function raises PluginError in place of returning a message. A tuple will do for a nested structure. A table is
    a dictionary, and that of `dtypes` is keyed by torch's own.
    """
    library.moe_describe_api.restype = ctypes.c_char_p
    lines = [line.split() for line in library.moe_describe_api().decode().splitlines()]
    structures: dict[str, Any] = {}  # by the key with which the description refers to them
    for name, key, size, field_names, *fields in (line[1:] for line in lines if line[0] == "struct"):
        structures[key] = _structure(name, int(size), field_names.split(","), fields, structures)
    functions = {}
    for name, *types in (line[1:] for line in lines if line[0] == "function"):
        function: Any = library[name]
        function.argtypes = [_ctype(type_name, structures, is_field=False) for type_name in types]
        function.restype = ctypes.c_char_p
        function.errcheck = _raise_if_failed
        functions[name] = function
    tables = {name: _table(name, entries) for name, *entries in (line[1:] for line in lines if line[0] == "table")}
    classes = {structure.__name__: structure for structure in structures.values()}
    return SimpleNamespace(**functions, **classes, **tables)


def _table(name: str, entries: list[str]) -> dict[Any, int]:
    """Return the dictionary of a table whose entries are KEY=NUMBER."""
    pairs = (entry.split("=") for entry in entries)
    return {getattr(torch, key) if name == "dtypes" else key: int(number) for key, number in pairs}


def _structure(name: str, size: int, field_names: list[str], fields: list[str], structures: dict[str, Any]) -> Any:
    """Return the ctypes class of a structure whose fields are OFFSET:TYPE. Raise if ctypes lays it out otherwise."""
    members = []
    offsets = []
    for field_name, field in zip(field_names, fields, strict=True):
        offset, type_name = field.split(":")
        members.append((field_name, _ctype(type_name, structures, is_field=True)))
        offsets.append(int(offset))
    structure = type(name, (ctypes.Structure,), {"__slots__": (), "_fields_": members})
    ctypes_offsets = [getattr(structure, field_name).offset for field_name in field_names]
    if ctypes.sizeof(structure) != size or ctypes_offsets != offsets:
        raise BuildError(f"the compiler lays out {name} in a way of its own. Build without flags that pack structs.")
    return structure


def _ctype(name: str, structures: dict[str, Any], is_field: bool) -> Any:
    """Return the ctypes type for a type's name in the library's description."""
    array = re.fullmatch(r"(\d+)x(.*)", name)
    if array:
        return _ctype(array[2], structures, is_field) * int(array[1])
    if not name.startswith("*"):
        if name in structures:
            return structures[name]
        return ctypes.c_char if name == "c1" else np.ctypeslib.as_ctypes_type(name)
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
    if is_out_of_memory:
        raise OutOfMemoryError(message.decode())
    raise PluginError(message.decode())


def matrix(api: Any, tensor: torch.Tensor) -> Any:
    """Return the library's Matrix that views a tensor. The caller keeps the tensor alive."""
    return api.Matrix(tensor.data_ptr(), api.dtypes[tensor.dtype], *tensor.stride())


def batch(api: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> Any:
    """Return the library's Batch for one call of a layer. The caller keeps the tensors alive."""
    return api.Batch(matrix(api, x), matrix(api, ids), matrix(api, weights), out.data_ptr(), *ids.shape)


def array(kind: Any, values: Iterable[object]) -> Any:
    """Return a ctypes array of the values."""
    items = list(values)
    return (kind * len(items))(*items)
