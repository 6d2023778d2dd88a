"""The structures and functions of csrc/bindings/c_api.cpp."""

import ctypes
from collections.abc import Mapping
from ctypes import POINTER, Structure, c_bool, c_char_p, c_double, c_float, c_int32, c_int64, c_void_p
from typing import Any

import torch

from moe_plugin.errors import PluginError

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int64)


class Layout(Structure):
    _fields_ = (
        ("rows", c_int32),
        ("columns", c_int32),
        ("block_columns", c_int32),
        ("scale_type", c_int32),
        ("codebook", c_char_p),
    )


class ProjectionSpec(Structure):
    _fields_ = (("kernels", c_void_p), ("layout", Layout), ("has_bias", c_bool))


class Activation(Structure):
    _fields_ = (("kind", c_int32), ("parameters", c_float * 2))


class LayerSpec(Structure):
    _fields_ = (
        ("tier", c_void_p),
        ("projections", ProjectionSpec * 3),
        ("activation", Activation),
        ("experts", c_int32),
        ("threads", c_int32),
        ("precise", c_bool),
        ("weight_on_input", c_bool),
        ("poison", c_bool),
    )


class Work(Structure):
    _fields_ = (("routes", c_int64), ("inactive_routes", c_int64), ("bytes", c_int64), ("nanoseconds", c_int64))


class Plane(Structure):
    _fields_ = (("start", c_void_p), ("row_bytes", c_int64))


class Source(Structure):
    _fields_ = (("data", Plane), ("scales", Plane), ("zero_points", Plane))


def plane(matrix: torch.Tensor | None) -> Plane:
    """The caller keeps the tensor alive."""
    return Plane() if matrix is None else Plane(matrix.data_ptr(), matrix.stride(0) * matrix.element_size())


class Matrix(Structure):
    _fields_ = (("start", c_void_p), ("type", c_int32), ("row_stride", c_int64), ("column_stride", c_int64))


class Batch(Structure):
    _fields_ = (
        ("x", Matrix),
        ("ids", Matrix),
        ("weights", Matrix),
        ("out", c_void_p),
        ("tokens", c_int64),
        ("top_k", c_int32),
        ("has_float_output", c_bool),
        ("awake_microseconds", c_int32),
    )


def matrix(tensor: torch.Tensor) -> Matrix:
    return Matrix(tensor.data_ptr(), DTYPES.index(tensor.dtype), *tensor.stride())


_SIGNATURES: dict[str, list[Any]] = {
    "moe_set_cores": [POINTER(c_int32), c_int32, POINTER(c_int32), c_int32],
    "moe_create_layer": [POINTER(LayerSpec), POINTER(c_int64), POINTER(c_int64), POINTER(POINTER(Work))],
    "moe_destroy_layer": [c_int64],
    "moe_show_layer": [c_int64, POINTER(c_void_p)],
    "moe_pack": [c_int64, c_int32, c_int32, POINTER(Source), c_void_p, c_float],
    "moe_quantize": [c_void_p, c_int32, POINTER(Plane), c_int32, c_int32, c_int32, c_int32, c_void_p, c_void_p],
    "moe_measure_reading": [c_int64, c_void_p, c_int32, POINTER(c_double)],
    "moe_measure_multiplying": [c_void_p, c_int32, c_int32, POINTER(c_double)],
}


def _raise_if_failed(message: Any, *_: object) -> None:
    if message is not None:
        raise PluginError(message.decode())


def declare(runtime: ctypes.CDLL, signatures: Mapping[str, list[Any]] = _SIGNATURES) -> None:
    for name, arguments in signatures.items():
        function = getattr(runtime, name)
        function.argtypes, function.restype, function.errcheck = arguments, c_char_p, _raise_if_failed
