"""A layer on a CUDA device."""

import functools
import math
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_int32, c_void_p, cast
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from moe_plugin.backends.base import LayerBuilder, Split
from moe_plugin.backends.cuda import lifetime, pinning, rates
from moe_plugin.backends.cuda.uploads import CudaUploads
from moe_plugin.backends.cuda.workspace import MAX_TOP_K, Workspace
from moe_plugin.backends.gpu.layer import GpuLayer, RouteCounts
from moe_plugin.backends.gpu.uploads import NO_SLOT, native_array
from moe_plugin.backends.native.runtime import awake_microseconds
from moe_plugin.backends.packing.matrix import codebook
from moe_plugin.core.routes import NO_FILTER, RouteFilter
from moe_plugin.jit import loading
from moe_plugin.jit.c_api import matrix
from moe_plugin.storage.packed import PackedExperts

REPRODUCIBLE_TOKENS = 16  # as in csrc/common/batch.h
LEAST_GAIN = 1 / 8  # for which streaming is worth its two waits for the GPU


@dataclass(frozen=True)
class CudaBuilder(LayerBuilder):
    workspace: Workspace
    is_pipelined: bool
    break_even_routes: float = math.inf  # that the CPU runs in the time that copying an expert takes
    route_seconds: float | None = None  # on the CPU, if that was measured
    failed_check: str | None = None

    def build(self, on_host: PackedExperts, to_upload: PackedExperts, device_experts: Sequence[int]) -> "CudaLayer":
        return CudaLayer(self, on_host, to_upload, device_experts)

    def describe_measurements(self) -> str | None:
        routes = self.break_even_routes
        return f"streaming one takes as long as {routes:g} routes on the CPU" if math.isfinite(routes) else None


class CudaLayer(GpuLayer):
    def __init__(self, builder: CudaBuilder, *experts: Any) -> None:
        self._workspace, self.break_even_routes = builder.workspace, builder.break_even_routes
        self._route_seconds, self.is_pinned = builder.route_seconds, False
        self.gpu, self.is_pipelined = self._workspace.gpu, builder.is_pipelined
        self.failed_check = builder.failed_check
        self._multiplies = builder.split is not Split.HAND_OFF_ONLY
        super().__init__(builder, *experts)

    def _upload(self, **fields: Any) -> None:
        runtime = self.gpu.runtime
        codecs = self.config.codecs if self._multiplies else []
        self._native = c_void_p()
        spec = runtime.CudaLayerSpec(
            workspace=self._workspace.handle,
            device_experts=len(self.device_experts),
            kernels=tuple(codec and loading.kernel_table(self.gpu.libraries([codec])[1]) for codec in codecs),
            codebook_bytes=tuple(len((codec and codebook(codec)) or b"") for codec in codecs),
            awake_microseconds=awake_microseconds((self.host or self).config.options),
            is_pipelined=self.is_pipelined,
            **fields,
        )
        torch.cuda.empty_cache()  # loading leaves freed memory there, and only torch's own requests would reclaim it
        runtime.moe_cuda_create_layer(spec, self._native)
        free = functools.partial(runtime.moe_cuda_destroy_layer, self._native)
        lifetime.free_with(self, self.gpu, free, needs=(self.host, self._workspace))
        if self.host and self._multiplies and not pinning.pinned.offer(self, pinning.limit_of(self.config.options)):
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
        timed, size = self._workspace.ring_seconds, self.expert_bytes
        if size not in timed:
            timed[size] = self.copy_seconds(rates.timed_experts(size, self.on_host.slots))
        self.break_even_routes = max(self.break_even_routes, rates.break_even(timed[size], self._route_seconds))

    @property
    def uses_host_functions(self) -> bool:
        return self._workspace.uses_host_functions

    def route_counts(self) -> RouteCounts:
        counts = np.empty(self.experts + 3, np.int64)
        self.gpu.runtime.moe_cuda_read_route_counts(self._native, np.ctypeslib.as_ctypes(counts))
        return RouteCounts(counts[:-3], *counts[-3:].tolist())

    @property
    def upload_reads(self) -> int:
        return 1 if self.is_pinned else super().upload_reads

    def uploads_for(self, layers: Sequence[Self]) -> CudaUploads:
        return CudaUploads(self.gpu, layers, [layer._native for layer in layers])

    def streams_above(self, top_k: int) -> float:
        """With even routes, streaming gains an expert's routes over those that break even. Uneven ones gain more."""
        return max(LEAST_GAIN * self.break_even_routes * self.experts / top_k, REPRODUCIBLE_TOKENS)

    def copy_seconds(self, experts: int) -> float:
        """The time for each expert, when that many of the CPU's are copied as streaming would."""
        count = min(experts, self.on_host.slots)
        return rates.least_seconds(lambda: self.gpu.runtime.moe_cuda_time_copies(self._native, count)) / count

    def _run(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, route_filter: RouteFilter
    ) -> torch.Tensor:
        tokens, top_k = ids.shape
        if top_k > MAX_TOP_K:
            raise ValueError(f"topk_ids: expected at most {MAX_TOP_K} routes a token on a GPU, got {top_k}")
        if not _kernels_can_read(route_filter, ids):
            ids = route_filter.apply(ids)
            route_filter = NO_FILTER
        out = x.new_empty(x.shape)
        batch = self._native_batch(x, ids, weights, out)
        break_even = self.break_even_routes if tokens > self.streams_above(top_k) else 0
        keeps = self._keeps(ids, route_filter) if break_even else (None, 0)
        native_filter = self._native_filter(route_filter)
        self.gpu.runtime.moe_cuda_forward(self._native, batch, native_filter, break_even, *keeps, self.gpu.stream())
        for keep in keeps[0] or ():
            if self.chooser and keep.is_kept:
                self.note_move(keep.evicted, NO_SLOT)
                self.note_move(keep.expert, keep.slot)
                self.chooser.note_kept(keep.expert, keep.slot)
        return out

    def native_call(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> Any:
        """Return a call of this layer for the runtime to make. The caller keeps the tensors alive."""
        return self.gpu.runtime.LayerCall(self._native, self._native_batch(x, ids, weights, out))

    def _native_batch(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> Any:
        return self.gpu.runtime.Batch(matrix(x), matrix(ids), matrix(weights), out.data_ptr(), *ids.shape)

    def _native_filter(self, route_filter: RouteFilter) -> Any:
        native = self.gpu.runtime.RouteFilter()
        if route_filter.is_padding is not None:
            native.is_padding = cast(route_filter.is_padding.data_ptr(), POINTER(c_bool))
        if route_filter.real_rows is not None:
            native.real_rows = cast(route_filter.real_rows.data_ptr(), POINTER(c_int32))
        if route_filter.expert_map is not None:
            native.expert_map = cast(route_filter.expert_map.data_ptr(), POINTER(c_int32))
            native.mapped_experts = len(route_filter.expert_map)
        return native

    def _keeps(self, ids: torch.Tensor, route_filter: RouteFilter) -> tuple[Any, int]:
        """This waits for the routes, as streaming is about to anyway."""
        if not self.chooser or self.gpu.is_capturing():
            return None, 0
        every = route_filter.apply(ids).cpu().numpy()
        routes = np.bincount(every[(every >= 0) & (every < self.experts)], minlength=self.experts)
        keeps = [(expert, self.device_experts[slot], slot) for expert, slot in self.chooser.worth_keeping(routes)]
        return native_array(self.gpu.runtime.Keep, keeps)


def _kernels_can_read(route_filter: RouteFilter, ids: torch.Tensor) -> bool:
    """Whether its tensors suit RouteFilter in csrc/cuda/kernels/arguments.h, as those of both engines do."""

    def is_plain(tensor: torch.Tensor | None, dtype: torch.dtype, size: int | None = None) -> bool:
        if tensor is None:
            return True
        has_size = size in (None, tensor.numel())
        return has_size and tensor.dtype == dtype and tensor.device == ids.device and tensor.is_contiguous()

    return (
        is_plain(route_filter.is_padding, torch.bool, len(ids))
        and is_plain(route_filter.real_rows, torch.int32, 1)
        and is_plain(route_filter.expert_map, torch.int32)
    )
