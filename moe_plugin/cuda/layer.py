"""A layer with some or all of its experts on a GPU, and the rest on the CPU."""

import functools
import math
from collections.abc import Sequence
from ctypes import Array, c_bool, c_int32, c_void_p
from dataclasses import dataclass

import torch

from moe_plugin.cpu.layer import CpuLayer, PoisonedLayer, codebook
from moe_plugin.cuda import abi, lifetime, op
from moe_plugin.cuda.gpu import Gpu
from moe_plugin.cuda.workspace import Workspace
from moe_plugin.layer_definition import LayerDefinition
from moe_plugin.log import log
from moe_plugin.machine.tiers import Tier
from moe_plugin.native import libraries


@dataclass(frozen=True)
class Target:
    """What a layer is built for. The CPU packs the GPU's experts too."""

    gpu: Gpu
    tier: Tier
    precision: str
    threads: int
    poison: bool = False

    def pack(self, definition: LayerDefinition, experts: Sequence[int]) -> CpuLayer:
        return (PoisonedLayer if self.poison else CpuLayer)(
            definition, self.tier, self.precision, self.threads, experts
        )


class CudaLayer:
    def __init__(
        self,
        definition: LayerDefinition,
        target: Target,
        device_experts: Sequence[int],
        workspace: Workspace,
        break_even_routes: float = math.inf,
    ) -> None:
        """Copying an expert to the GPU takes as long as the CPU takes for `break_even_routes`."""
        self.gpu, self.break_even_routes = target.gpu, break_even_routes
        self._experts, self._width = workspace.sizes.experts, definition.width
        host_experts = sorted(set(range(definition.experts)) - set(device_experts))
        codecs = [weight._encoding.codec if weight else None for weight in definition.projections]

        staged = target.pack(definition, device_experts) if device_experts else None
        self.host = target.pack(definition, host_experts) if host_experts else None
        self.device_bytes, self.host_bytes = (part.nbytes if part else 0 for part in (staged, self.host))
        spec = abi.LayerSpec(
            workspace=workspace.handle,
            to_upload=staged and staged.packed(),
            on_host=self.host and self.host.packed(),
            device_slots=self._slot_map(device_experts),
            host_slots=self._slot_map(host_experts),
            kernels=tuple(codec and libraries.kernel_table(self.gpu.libraries([codec])[1]) for codec in codecs),
            codebook_bytes=tuple(len((codec and codebook(codec)) or b"") for codec in codecs),
        )
        runtime, self._native = self.gpu.runtime, c_void_p()
        runtime.moe_cuda_create_layer(spec, self._native, is_pinned := c_bool())
        free = functools.partial(runtime.moe_cuda_destroy_layer, self._native)
        lifetime.free_with(self, self.gpu, free, needs=(self.host, workspace))
        self._handle_tensor = op.register(self)
        if not is_pinned:
            _warn_of_pageable_memory(self.gpu)

    def _slot_map(self, held: Sequence[int]) -> Array[c_int32]:
        slots = {expert: slot for slot, expert in enumerate(held)}
        return (c_int32 * self._experts)(*(slots.get(expert, -1) for expert in range(self._experts)))

    @property
    def nbytes(self) -> int:
        return self.device_bytes + self.host_bytes

    def streams_above(self, top_k: int) -> float:
        """The tokens at which the average expert is half way to breaking even, so that the busiest are there."""
        return max(self.break_even_routes * self._experts / top_k / 2, abi.REPRODUCIBLE_TOKENS)

    def rehearse_copies(self) -> None:
        self.gpu.runtime.moe_cuda_rehearse_copies(self._native)

    def __call__(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return op.experts(x, ids, weights, self._handle_tensor)

    def run(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        tokens, top_k = ids.shape
        if not x.device == ids.device == weights.device == self.gpu.device or (
            (x.shape, weights.shape) != ((tokens, self._width), ids.shape)
            or (x.is_floating_point(), ids.is_floating_point(), weights.is_floating_point()) != (True, False, True)
        ):
            raise ValueError("moe_plugin_cuda::experts got unsuitable tensors; call it through moe_plugin.Experts")
        if top_k > abi.MAX_TOP_K:
            raise ValueError(f"topk_ids: expected at most {abi.MAX_TOP_K} routes a token on a GPU, got {top_k}")
        if tokens == 0 or top_k == 0:
            return x.new_zeros(x.shape)
        out = x.new_empty(x.shape)
        batch = abi.Batch(abi.matrix(x), abi.matrix(ids), abi.matrix(weights), out.data_ptr(), tokens, top_k)
        break_even = self.break_even_routes if tokens > self.streams_above(top_k) else 0
        self.gpu.runtime.moe_cuda_forward(self._native, batch, break_even, self.gpu.stream())
        return out


@functools.cache
def _warn_of_pageable_memory(gpu: Gpu) -> None:
    log.warning(
        "the system would not pin the CPU's experts, so long prompts reach %s more slowly. "
        "Raise the limit on locked memory (ulimit -l, or --ulimit memlock=-1 for a container).",
        gpu.name,
    )
