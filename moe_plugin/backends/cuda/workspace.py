"""The buffers and the host thread that the layers of one shape share."""

import dataclasses
import functools
import os
from ctypes import c_bool, c_void_p
from typing import Self

from moe_plugin.backends.base import LayerConfig, Options, Split
from moe_plugin.backends.cuda import lifetime
from moe_plugin.backends.cuda.device import CudaDevice
from moe_plugin.util.checks import check_choice
from moe_plugin.util.log import log

MAX_TOP_K = 1024
WAYS = ("auto", "memory", "host-functions")  # of the hand-off
SCRATCH_BYTES = 176 << 20  # with which 4,096 tokens of Qwen3-30B are one pass
LOAD_BYTES = 64 << 20  # of each buffer for streamed experts, or one expert if that is more
RING_BYTES = 16 << 20  # of pinned memory, for experts that are not pinned themselves
PIECE_BYTES = 2 << 20  # of an upload: 80 µs of PCIe 4.0, which is less than attention takes
PROBE_SECONDS = 5.0  # for an empty hand-off, before another way is tried
PATIENCE_SECONDS = 60.0  # with the CPU's share of a layer, and as much again for each 1024 tokens
_MAX_PASS_ROUTES, _MAX_HAND_OFF_TOKENS = 16384, 16384
_PASS_TOP_K, _HAND_OFF_TOP_K, _MOST_GAIN = 8, 32, 8  # that csrc/cuda/runtime/workspace.cpp sizes its buffers for
_WAY_VARIABLE = "MOE_PLUGIN_HAND_OFF"


@dataclasses.dataclass(frozen=True)
class Sizes:
    experts: int
    width: int
    intermediate: int
    pass_routes: int
    hand_off_tokens: int = 0
    load_bytes: int = 0
    piece_bytes: int = 0

    @classmethod
    def of(cls, config: LayerConfig, split: Split) -> Self:
        up, tokens = config.layout.up, config.options.batch_tokens
        return cls.for_shape(config.experts, (up.rows, up.columns), config.expert_bytes, tokens, split)

    @classmethod
    def for_shape(cls, experts: int, shape: tuple[int, int], expert_bytes: int, tokens: int, split: Split) -> Self:
        intermediate, width = shape
        route_bytes = 4 * (max(width, intermediate) + intermediate) + width // 2
        sizes = cls(experts, width, intermediate, min(max(SCRATCH_BYTES // route_bytes, MAX_TOP_K), _MAX_PASS_ROUTES))
        if split is Split.NONE:
            return sizes
        return dataclasses.replace(
            sizes,
            hand_off_tokens=min(tokens, _MAX_HAND_OFF_TOKENS),
            load_bytes=max(LOAD_BYTES, expert_bytes),
            piece_bytes=PIECE_BYTES if split is Split.ADAPTING else 0,
        )


def planned_bytes(shape: tuple[int, int], expert_bytes: int, batch_tokens: int, split: Split) -> tuple[int, int]:
    """What a workspace will allocate, on the GPU and in pinned RAM."""
    sizes, (intermediate, width) = Sizes.for_shape(1, shape, expert_bytes, batch_tokens, split), shape
    scratch = 4 * sizes.pass_routes * (width // _PASS_TOP_K + intermediate + max(width, intermediate) + _MOST_GAIN)
    if split is Split.NONE:
        return scratch, 0
    hand_off = 4 * sizes.hand_off_tokens * (width + _HAND_OFF_TOP_K)
    return scratch + hand_off + 2 * sizes.load_bytes, 2 * hand_off + RING_BYTES + 2 * sizes.piece_bytes


def way_of(options: Options) -> str:
    check_choice(_WAY_VARIABLE, way := options.hand_off or os.environ.get(_WAY_VARIABLE) or "auto", WAYS)
    return way


class Workspace:
    def __init__(self, gpu: CudaDevice, sizes: Sizes, way: str) -> None:
        self.gpu, self.sizes, self.handle = gpu, sizes, c_void_p()
        self.ring_seconds: dict[int, float] = {}  # to copy an expert through the ring, by its bytes
        spec = gpu.runtime.WorkspaceSpec(
            gpu.index, *dataclasses.astuple(sizes), RING_BYTES, PATIENCE_SECONDS, PROBE_SECONDS, WAYS.index(way)
        )
        gpu.runtime.moe_cuda_create_workspace(spec, self.handle, uses_host_functions := c_bool())
        lifetime.free_with(self, gpu, functools.partial(gpu.runtime.moe_cuda_destroy_workspace, self.handle))
        self.uses_host_functions = uses_host_functions.value
        if uses_host_functions and way == "auto":
            _warn_of_host_functions(gpu)


@functools.cache
def _warn_of_host_functions(gpu: CudaDevice) -> None:
    log.warning(
        "%s cannot replay stream memory operations, so layers reach the CPU through host functions, which is slower. "
        "A newer driver may help. --moe-hand-off host-functions skips the attempt.",
        gpu.name,
    )
