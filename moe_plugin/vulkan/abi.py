"""The structures and functions of csrc/vulkan/runtime/c_api.cpp."""

from ctypes import POINTER, Structure, c_bool, c_char, c_char_p, c_double, c_int32, c_int64, c_void_p
from typing import Any

from moe_plugin.native.abi import Batch


class Adapter(Structure):
    _fields_ = (("name", c_char * 256), ("type", c_int32), ("lacks", c_char_p))


class Shader(Structure):
    _fields_ = (("code", c_char_p), ("bytes", c_int64))


class WorkspaceSpec(Structure):
    _fields_ = (("device", c_void_p), ("buffer_bytes", c_int64), ("stages", Shader * 4))


class LayerSpec(Structure):
    _fields_ = (
        ("workspace", c_void_p),
        ("staging", c_void_p),
        ("source", c_void_p),
        ("on_host", c_void_p),
        ("source_slots", POINTER(c_int32)),
        ("device_slots", POINTER(c_int32)),
        ("host_slots", POINTER(c_int32)),
        ("experts", c_int32),
        ("slots", c_int32),
        ("bank_bytes", c_int64),
        ("shaders", Shader * 3),
    )


SIGNATURES: dict[str, list[Any]] = {
    "moe_vulkan_create_instance": [c_char_p, POINTER(c_void_p)],
    "moe_vulkan_count_adapters": [c_void_p, POINTER(c_int32)],
    "moe_vulkan_describe": [c_void_p, c_int32, POINTER(Adapter)],
    "moe_vulkan_create_device": [c_void_p, c_int32, c_double, POINTER(c_void_p)],
    "moe_vulkan_free_bytes": [c_void_p, POINTER(c_int64)],
    "moe_vulkan_create_buffer": [c_void_p, c_int64, POINTER(c_void_p)],
    "moe_vulkan_create_workspace": [POINTER(WorkspaceSpec), POINTER(c_void_p)],
    "moe_vulkan_copy_half": [c_void_p, c_void_p],
    "moe_vulkan_create_layer": [POINTER(LayerSpec), POINTER(c_void_p)],
    "moe_vulkan_destroy": [c_void_p],
    "moe_vulkan_forward": [c_void_p, POINTER(Batch)],
    "moe_vulkan_tally": [c_void_p, c_void_p],
    "moe_vulkan_stage": [c_void_p, c_int32, c_int64],
    "moe_vulkan_is_staged": [c_void_p, POINTER(c_bool)],
    "moe_vulkan_admit": [c_void_p, c_int32, c_int64, c_int32],
}
