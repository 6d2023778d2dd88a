"""The buffers and the host thread that the layers of one shape share."""

import dataclasses
import functools
import weakref
from ctypes import c_bool, c_void_p
from typing import TYPE_CHECKING

from moe_plugin.cuda import abi, lifetime
from moe_plugin.device import interface
from moe_plugin.device.interface import Split
from moe_plugin.layer_definition import LayerDefinition
from moe_plugin.log import log

if TYPE_CHECKING:
    from moe_plugin.cuda.gpu import Gpu

SCRATCH_BYTES = 128 << 20
LOAD_BYTES = 64 << 20  # of each buffer for streamed experts, or one expert if that is more
PATIENCE_SECONDS = 60.0  # with the CPU's share of a layer, and as much again for each 1024 tokens
_MAX_PASS_ROUTES, _MAX_HAND_OFF_TOKENS = 16384, 16384

_batch_tokens = 8192


def expect_batches_of(tokens: int) -> None:
    """Sizes the hand-offs that are made from now on. A larger batch goes in several parts."""
    global _batch_tokens
    _batch_tokens = min(tokens, _MAX_HAND_OFF_TOKENS)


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
        spec = abi.WorkspaceSpec(gpu.index, *dataclasses.astuple(sizes), PATIENCE_SECONDS)
        gpu.runtime.moe_cuda_create_workspace(spec, self.handle, uses_host_functions := c_bool())
        lifetime.free_with(self, gpu, functools.partial(gpu.runtime.moe_cuda_destroy_workspace, self.handle))
        if uses_host_functions:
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
        "A newer driver may help.",
        gpu.name,
    )
