"""A layer on a CUDA device."""

import functools
import math
from collections.abc import Sequence
from ctypes import c_bool, c_int32, c_void_p
from dataclasses import dataclass

import numpy as np
import torch

from moe_plugin.cpu import pool
from moe_plugin.cpu.layer import codebook
from moe_plugin.cuda import abi, lifetime, pinning, rates
from moe_plugin.cuda.workspace import Workspace
from moe_plugin.device import op
from moe_plugin.device.interface import Prepared
from moe_plugin.device.layer import DeviceLayer, Tally, Upload
from moe_plugin.layer_definition import LayerDefinition
from moe_plugin.native import libraries
from moe_plugin.native.abi import Batch, matrix


@dataclass(frozen=True)
class PreparedCuda(Prepared):
    workspace: Workspace
    break_even_routes: float = math.inf  # that the CPU runs in the time that copying an expert takes
    route_seconds: float | None = None  # on the CPU, if that was measured

    def build(self, definition: LayerDefinition, device_experts: Sequence[int]) -> "CudaLayer":
        return CudaLayer(definition, self, device_experts)

    def remark(self) -> str | None:
        routes = self.break_even_routes
        return f"streaming one takes as long as {routes:g} routes on the CPU" if math.isfinite(routes) else None


class CudaLayer(DeviceLayer):
    def __init__(self, definition: LayerDefinition, prepared: PreparedCuda, device_experts: Sequence[int]) -> None:
        self._workspace, self.break_even_routes = prepared.workspace, prepared.break_even_routes
        self._route_seconds, self.is_pinned = prepared.route_seconds, False
        self.gpu, self.staging_bytes = self._workspace.gpu, self._workspace.sizes.staging_bytes
        self._experts, self._width = self._workspace.sizes.experts, definition.width
        self._codecs = [weight._encoding.codec if weight else None for weight in definition.projections]
        super().__init__(definition, prepared, device_experts)

    def _upload(self, upload: Upload) -> None:
        missing = [-1] * (self._experts - self.experts)  # the layer that times streaming has fewer than its workspace
        spec = abi.LayerSpec(
            workspace=self._workspace.handle,
            to_upload=upload.source and upload.source.packed(),
            uploaded_slots=upload.source_slots,
            device_experts=len(self.device_experts),
            on_host=self.host and self.host.packed(),
            device_slots=(c_int32 * self._experts)(*upload.device_slots, *missing),
            host_slots=(c_int32 * self._experts)(*upload.host_slots, *missing),
            kernels=tuple(codec and libraries.kernel_table(self.gpu.libraries([codec])[1]) for codec in self._codecs),
            codebook_bytes=tuple(len((codec and codebook(codec)) or b"") for codec in self._codecs),
            awake_microseconds=pool.awake_microseconds(self.target.threads),
        )
        runtime, self._native = self.gpu.runtime, c_void_p()
        torch.cuda.empty_cache()  # loading leaves freed memory there, and only torch's own requests would reclaim it
        runtime.moe_cuda_create_layer(spec, self._native)
        free = functools.partial(runtime.moe_cuda_destroy_layer, self._native)
        lifetime.free_with(self, self.gpu, free, needs=(self.host, self._workspace))
        self._handle_tensor = op.register(self)
        if self.host and not pinning.ledger().offer(self):
            self._expect_slower_copies()

    def pin(self) -> bool:
        self.gpu.runtime.moe_cuda_pin_experts(self._native, is_pinned := c_bool())
        self.is_pinned = is_pinned.value
        return self.is_pinned

    def unpin(self) -> None:
        self.gpu.runtime.moe_cuda_unpin_experts(self._native)
        self.is_pinned = False
        self._expect_slower_copies()

    def could_pin(self, size: int) -> bool:
        self.gpu.runtime.moe_cuda_can_pin(self._workspace.handle, size, can_pin := c_bool())
        return can_pin.value

    def _expect_slower_copies(self) -> None:
        """Through the ring, an expert needs more routes to be worth streaming."""
        if self._route_seconds is None:
            return
        timed, size = self._workspace.ring_seconds, self.host_bytes // self.host_experts
        if size not in timed:
            timed[size] = self.copy_seconds(rates.timed_experts(size, self.host_experts))
        self.break_even_routes = max(self.break_even_routes, rates.break_even(timed[size], self._route_seconds))

    @property
    def uses_host_functions(self) -> bool:
        return self._workspace.uses_host_functions

    @property
    def host_experts(self) -> int:
        return self.experts if self.adapts else self.experts - len(self.device_experts)

    def tally(self) -> Tally:
        counts = np.empty(self._experts + 3, np.int64)
        self.gpu.runtime.moe_cuda_read_tally(self._native, counts.ctypes.data)
        return Tally(counts[:-3], *counts[-3:].tolist())

    def stage(self, expert: int, offset: int) -> None:
        self.gpu.runtime.moe_cuda_stage(self._native, expert, offset)

    def is_staged(self) -> bool:
        self.gpu.runtime.moe_cuda_is_staged(self._workspace.handle, is_staged := c_bool())
        return is_staged.value

    def _admit(self, expert: int, offset: int, evicted: int, slot: int) -> None:
        self.gpu.runtime.moe_cuda_admit(self._native, expert, offset, evicted, slot, self.gpu.stream())

    def streams_above(self, top_k: int) -> float:
        """The tokens at which the average expert is half way to breaking even, so that the busiest are there."""
        return max(self.break_even_routes * self._experts / top_k / 2, abi.REPRODUCIBLE_TOKENS)

    def copy_seconds(self, experts: int) -> float:
        """For each, when that many of the CPU's are copied as streaming would."""
        count = min(experts, self.host_experts)
        return rates.least_seconds(lambda: self.gpu.runtime.moe_cuda_rehearse_copies(self._native, count)) / count

    def __call__(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return op.experts(x, ids, weights, self._handle_tensor)

    def run(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        op.check(x, ids, weights, self.gpu.device, self._width)
        tokens, top_k = ids.shape
        if top_k > abi.MAX_TOP_K:
            raise ValueError(f"topk_ids: expected at most {abi.MAX_TOP_K} routes a token on a GPU, got {top_k}")
        if tokens == 0 or top_k == 0:
            return x.new_zeros(x.shape)
        out = x.new_empty(x.shape)
        batch = Batch(matrix(x), matrix(ids), matrix(weights), out.data_ptr(), tokens, top_k)
        break_even = self.break_even_routes if tokens > self.streams_above(top_k) else 0
        self.gpu.runtime.moe_cuda_forward(self._native, batch, break_even, self.gpu.stream())
        return out
