"""The buffers and the host thread that the layers of one shape share."""

import dataclasses
import functools
import os
import weakref
from ctypes import c_bool, c_void_p
from typing import TYPE_CHECKING

from moe_plugin.checks import check_choice
from moe_plugin.cuda import abi, lifetime
from moe_plugin.device import interface
from moe_plugin.device.interface import Split
from moe_plugin.layer_definition import LayerDefinition
from moe_plugin.log import log

if TYPE_CHECKING:
    from moe_plugin.cuda.gpu import Gpu

SCRATCH_BYTES = 128 << 20
LOAD_BYTES = 64 << 20  # of each buffer for streamed experts, or one expert if that is more
RING_BYTES = 16 << 20  # of pinned memory, for experts that are not pinned themselves
PROBE_SECONDS = 5.0  # for an empty hand-off, before another way is tried
PATIENCE_SECONDS = 60.0  # with the CPU's share of a layer, and as much again for each 1024 tokens
_MAX_PASS_ROUTES, _MAX_HAND_OFF_TOKENS = 16384, 16384
_WAY_VARIABLE = "MOE_PLUGIN_HAND_OFF"

_batch_tokens = 8192
_way: str | None = None


def expect_batches_of(tokens: int) -> None:
    """Sizes the hand-offs that are made from now on. A larger batch goes in several parts."""
    global _batch_tokens
    _batch_tokens = min(tokens, _MAX_HAND_OFF_TOKENS)


def hand_off_through(way: str) -> None:
    """For the hand-offs that are made from now on. Outside a server, the setting's variable chooses."""
    global _way
    _way = way


@dataclasses.dataclass(frozen=True)
class Sizes:
    experts: int
    width: int
    intermediate: int
    pass_routes: int
    hand_off_tokens: int = 0
    load_bytes: int = 0
    staging_bytes: int = 0


def sizes_for(definition: LayerDefinition, split: Split, expert_bytes: int) -> Sizes:
    experts, intermediate, width = definition.up._shape
    route_bytes = 4 * (max(width, intermediate) + intermediate) + width // 2
    sizes = Sizes(experts, width, intermediate, min(max(SCRATCH_BYTES // route_bytes, abi.MAX_TOP_K), _MAX_PASS_ROUTES))
    if split is Split.NONE:
        return sizes
    return dataclasses.replace(
        sizes,
        hand_off_tokens=_batch_tokens,
        load_bytes=max(LOAD_BYTES, expert_bytes),
        staging_bytes=max(interface.STAGING_BYTES, expert_bytes) if split is Split.ADAPTING else 0,
    )


class Workspace:
    def __init__(self, gpu: "Gpu", sizes: Sizes) -> None:
        self.gpu, self.sizes, self.handle = gpu, sizes, c_void_p()
        self.ring_seconds: dict[int, float] = {}  # to copy an expert through the ring, by its bytes
        way = _way or os.environ.get(_WAY_VARIABLE) or "auto"
        check_choice(_WAY_VARIABLE, way, abi.WAYS)
        spec = abi.WorkspaceSpec(
            gpu.index, *dataclasses.astuple(sizes), RING_BYTES, PATIENCE_SECONDS, PROBE_SECONDS, abi.WAYS.index(way)
        )
        gpu.runtime.moe_cuda_create_workspace(spec, self.handle, uses_host_functions := c_bool())
        lifetime.free_with(self, gpu, functools.partial(gpu.runtime.moe_cuda_destroy_workspace, self.handle))
        self.uses_host_functions = uses_host_functions.value
        if uses_host_functions and way == "auto":
            _warn_of_host_functions(gpu)


_shared: weakref.WeakValueDictionary[tuple["Gpu", Sizes], Workspace] = weakref.WeakValueDictionary()


def shared_workspace(gpu: "Gpu", sizes: Sizes) -> Workspace:
    if (workspace := _shared.get((gpu, sizes))) is None:
        workspace = _shared[gpu, sizes] = Workspace(gpu, sizes)
    return workspace


def before_step() -> None:
    """No Python runs in a replayed graph, so this raises what has failed in one, and wakes the threads for the next."""
    for workspace in list(_shared.values()):
        workspace.gpu.runtime.moe_cuda_expect_work(workspace.handle)


@functools.cache
def _warn_of_host_functions(gpu: "Gpu") -> None:
    log.warning(
        "%s cannot replay stream memory operations, so layers reach the CPU through host functions, which is slower. "
        "A newer driver may help. --moe-hand-off host-functions skips the attempt.",
        gpu.name,
    )
