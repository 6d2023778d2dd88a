"""The structures and functions of csrc/cuda/runtime/c_api.cpp."""

from ctypes import POINTER, Structure, c_bool, c_double, c_int32, c_int64, c_void_p
from typing import Any

from moe_plugin.native.abi import Batch

MAX_TOP_K = 1024
REPRODUCIBLE_TOKENS = 16
WAYS = ("auto", "memory", "host-functions")  # of the hand-off


class WorkspaceSpec(Structure):
    _fields_ = (
        ("device", c_int32),
        ("experts", c_int32),
        ("width", c_int32),
        ("intermediate", c_int32),
        ("pass_routes", c_int32),
        ("hand_off_tokens", c_int32),
        ("load_bytes", c_int64),
        ("staging_bytes", c_int64),
        ("ring_bytes", c_int64),
        ("patience_seconds", c_double),
        ("probe_seconds", c_double),
        ("way", c_int32),
    )


class LayerSpec(Structure):
    _fields_ = (
        ("workspace", c_void_p),
        ("to_upload", c_void_p),
        ("uploaded_slots", POINTER(c_int32)),
        ("device_experts", c_int32),
        ("on_host", c_void_p),
        ("device_slots", POINTER(c_int32)),
        ("host_slots", POINTER(c_int32)),
        ("kernels", c_void_p * 3),
        ("codebook_bytes", c_int32 * 3),
        ("awake_microseconds", c_int32),
    )


SIGNATURES: dict[str, list[Any]] = {
    "moe_cuda_create_workspace": [POINTER(WorkspaceSpec), POINTER(c_void_p), POINTER(c_bool)],
    "moe_cuda_destroy_workspace": [c_void_p],
    "moe_cuda_expect_work": [c_void_p],
    "moe_cuda_create_layer": [POINTER(LayerSpec), POINTER(c_void_p)],
    "moe_cuda_pin_experts": [c_void_p, POINTER(c_bool)],
    "moe_cuda_unpin_experts": [c_void_p],
    "moe_cuda_can_pin": [c_void_p, c_int64, POINTER(c_bool)],
    "moe_cuda_destroy_layer": [c_void_p],
    "moe_cuda_forward": [c_void_p, POINTER(Batch), c_double, c_void_p],
    "moe_cuda_read_tally": [c_void_p, c_void_p],
    "moe_cuda_stage": [c_void_p, c_int32, c_int64],
    "moe_cuda_is_staged": [c_void_p, POINTER(c_bool)],
    "moe_cuda_admit": [c_void_p, c_int32, c_int64, c_int32, c_int32, c_void_p],
    "moe_cuda_rehearse_copies": [c_void_p, c_int32],
}
