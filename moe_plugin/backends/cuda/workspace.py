"""The buffers and the host thread that the layers of one shape share, and their sizes.

Every size is chosen here and passed to the runtime, so that the planner needs no compiled library to know them.
"""

import dataclasses
import functools
import os
from ctypes import c_bool, c_void_p
from typing import Self

from moe_plugin.backends.base import LayerConfig, Options, Split
from moe_plugin.backends.cuda import lifetime
from moe_plugin.backends.cuda.device import CudaDevice
from moe_plugin.core.formats import STEP_COLUMNS
from moe_plugin.util.checks import check_choice
from moe_plugin.util.log import log
from moe_plugin.util.rounding import round_up

MAX_TOP_K = 1024
HAND_OFF_METHODS = ("auto", "memory", "host-functions")
SCRATCH_BYTES = 176 << 20  # with which 4,096 tokens of Qwen3-30B are one pass
LOAD_BYTES = 64 << 20  # of each buffer for streamed experts, or one expert if that is more
RING_BYTES = 16 << 20  # of pinned memory, for experts that are not pinned themselves
PIECE_BYTES = 2 << 20  # of an upload: 80 µs of PCIe 4.0, which is less than attention takes
PROBE_SECONDS = 5.0  # for an empty hand-off, before another method is tried
PATIENCE_SECONDS = 60.0  # with the CPU's share of a layer, and as much again for each 1024 tokens
_MAX_PASS_ROUTES = 16384
_MAX_HAND_OFF_TOKENS = 16384
_PASS_TOP_K = 8  # that the scratch is sized for; with fewer routes a token, the tokens limit a pass
_HAND_OFF_TOP_K = 32  # that the hand-off is sized for; with more routes a token, the routes limit it
_MOST_GAIN = 8  # times as many routes that a pass may take, with smaller encodings and ranges of columns
_METHOD_VARIABLE = "MOE_PLUGIN_HAND_OFF"


@dataclasses.dataclass(frozen=True)
class Sizes:
    """What decides the buffers of a workspace. The last three are zero if the CPU has no share."""

    experts: int
    width: int
    intermediate: int
    pass_routes: int  # that the scratch holds as floats, which are the largest encoding
    hand_off_tokens: int = 0
    load_bytes: int = 0
    piece_bytes: int = 0  # zero too if no expert ever moves

    @classmethod
    def of(cls, config: LayerConfig, split: Split) -> Self:
        up = config.layout.up
        batch_tokens = config.options.batch_tokens
        return cls.for_shape(config.experts, (up.rows, up.columns), config.expert_bytes, batch_tokens, split)

    @classmethod
    def for_shape(cls, experts: int, shape: tuple[int, int], expert_bytes: int, tokens: int, split: Split) -> Self:
        """Return the sizes for experts whose up projection has that shape, in batches of up to that many tokens."""
        intermediate, width = shape
        route_bytes = 4 * (max(width, intermediate) + intermediate) + 4 * width // _PASS_TOP_K
        pass_routes = min(max(SCRATCH_BYTES // route_bytes, MAX_TOP_K), _MAX_PASS_ROUTES)
        sizes = cls(experts, width, intermediate, pass_routes)
        if split is Split.NONE:
            return sizes
        return dataclasses.replace(
            sizes,
            hand_off_tokens=min(tokens, _MAX_HAND_OFF_TOKENS),
            load_bytes=max(LOAD_BYTES, expert_bytes),
            piece_bytes=PIECE_BYTES if split is Split.ADAPTING else 0,
        )

    @property
    def scratch_bytes(self) -> int:
        """The scratch that a pass needs: inputs for each token, and hidden values and sums for each route."""
        inputs = self.pass_routes // _PASS_TOP_K * _row_bytes(self.width)
        hidden = self.pass_routes * _row_bytes(self.intermediate)
        sums = self.pass_routes * _row_bytes(max(self.width, self.intermediate))
        return inputs + hidden + sums

    @property
    def most_routes(self) -> int:
        """The most routes in a pass, however little scratch each takes."""
        return _MOST_GAIN * self.pass_routes

    @property
    def hand_off_routes(self) -> int:
        """The most routes that one hand-off carries."""
        return max(self.hand_off_tokens * _HAND_OFF_TOP_K, MAX_TOP_K)


def _row_bytes(columns: int) -> int:
    """Return the bytes of a row of floats, padded to whole steps."""
    return 4 * round_up(columns, STEP_COLUMNS)


def planned_bytes(shape: tuple[int, int], expert_bytes: int, batch_tokens: int, split: Split) -> tuple[int, int]:
    """Return the bytes that a workspace and its scratch will take, on the GPU and in pinned RAM."""
    sizes = Sizes.for_shape(1, shape, expert_bytes, batch_tokens, split)
    for_passes = sizes.scratch_bytes + 4 * sizes.most_routes
    if split is Split.NONE:
        return for_passes, 0
    for_hand_off = 4 * (sizes.hand_off_tokens * sizes.width + sizes.hand_off_routes)
    on_device = for_passes + for_hand_off + 2 * sizes.load_bytes
    pinned = 2 * for_hand_off + RING_BYTES + 2 * sizes.piece_bytes
    return on_device, pinned


def hand_off_method(options: Options) -> str:
    """Return the one of HAND_OFF_METHODS that the options ask for, or else the environment."""
    method = options.hand_off or os.environ.get(_METHOD_VARIABLE) or "auto"
    check_choice(_METHOD_VARIABLE, method, HAND_OFF_METHODS)
    return method


class Workspace:
    """Owns a native workspace.

    It uses the scratch of `shares_scratch_with`, which grows if it is too small, or else it gets a new one. Calls of
    layers that share a scratch take turns.
    """

    def __init__(
        self, gpu: CudaDevice, sizes: Sizes, hand_off_method: str, shares_scratch_with: "Workspace | None" = None
    ) -> None:
        self.gpu = gpu
        self.handle = c_void_p()
        self.ring_seconds: dict[int, float] = {}  # to copy an expert through the ring, by its bytes
        spec = gpu.runtime.WorkspaceSpec(
            device=gpu.index,
            experts=sizes.experts,
            width=sizes.width,
            intermediate=sizes.intermediate,
            max_top_k=MAX_TOP_K,
            most_routes=sizes.most_routes,
            scratch_bytes=sizes.scratch_bytes,
            shares_scratch_with=shares_scratch_with.handle if shares_scratch_with else None,
            hand_off_tokens=sizes.hand_off_tokens,
            hand_off_routes=sizes.hand_off_routes,
            load_bytes=sizes.load_bytes,
            piece_bytes=sizes.piece_bytes,
            ring_bytes=RING_BYTES,
            patience_seconds=PATIENCE_SECONDS,
            probe_seconds=PROBE_SECONDS,
            may_use_memory_operations=hand_off_method in ("auto", "memory"),
            may_use_host_functions=hand_off_method in ("auto", "host-functions"),
        )
        uses_host_functions = c_bool()
        gpu.runtime.moe_cuda_create_workspace(spec, self.handle, uses_host_functions)
        lifetime.free_with(self, gpu, functools.partial(gpu.runtime.moe_cuda_destroy_workspace, self.handle))
        self.uses_host_functions = uses_host_functions.value
        if self.uses_host_functions and hand_off_method == "auto":
            _warn_of_host_functions(gpu)


@functools.cache
def _warn_of_host_functions(gpu: CudaDevice) -> None:
    log.warning(
        "%s cannot replay stream memory operations, so layers reach the CPU through host functions, which is slower. "
        "A newer driver may help. --moe-hand-off host-functions skips the attempt.",
        gpu.name,
    )
