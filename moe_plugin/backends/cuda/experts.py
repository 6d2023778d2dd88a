"""A layer with some or all of its experts on a CUDA device, and its builder."""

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
from moe_plugin.backends.gpu.layer import GpuLayer
from moe_plugin.backends.gpu.uploads import NO_SLOT
from moe_plugin.backends.native.runtime import awake_microseconds
from moe_plugin.backends.packing.matrix import codebook
from moe_plugin.core.formats import Codec
from moe_plugin.core.routes import NO_FILTER, RouteFilter
from moe_plugin.jit import c_api, loading
from moe_plugin.storage.packed import PackedExperts

LEAST_GAIN = 1 / 8  # for which streaming is worth its two waits for the GPU


@dataclass(frozen=True)
class CudaBuilder(LayerBuilder):
    """Builds layers in a mode that has passed its check, with the rates that decide when they stream."""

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
    """A layer whose calls are enqueued on torch's current stream, so that a CUDA graph can capture them."""

    def __init__(
        self, builder: CudaBuilder, on_host: PackedExperts, to_upload: PackedExperts, device_experts: Sequence[int]
    ) -> None:
        self._workspace = builder.workspace
        self.gpu = builder.workspace.gpu
        self.break_even_routes = builder.break_even_routes
        self._route_seconds = builder.route_seconds
        self.is_pinned = False
        self.is_pipelined = builder.is_pipelined
        self.failed_check = builder.failed_check
        self._multiplies = builder.split is not Split.HAND_OFF_ONLY
        super().__init__(builder, on_host, to_upload, device_experts, self.gpu.runtime)

    def _upload(self, **fields: Any) -> None:
        codecs = self.config.codecs if self._multiplies else []
        on_cpu = self.host or self
        self._native = c_void_p()
        spec = self._runtime.CudaLayerSpec(
            workspace=self._workspace.handle,
            device_experts=len(self.device_experts),
            kernels=tuple(self._kernel_table(codec) if codec else None for codec in codecs),
            codebook_bytes=tuple(len(codebook(codec) or b"") if codec else 0 for codec in codecs),
            awake_microseconds=awake_microseconds(on_cpu.config.options),
            is_pipelined=self.is_pipelined,
            **fields,
        )
        torch.cuda.empty_cache()  # loading leaves freed memory there, and only torch's own requests would reclaim it
        self._runtime.moe_cuda_create_layer(spec, self._native)
        free = functools.partial(self._runtime.moe_cuda_destroy_layer, self._native)
        lifetime.free_with(self, self.gpu, free, needs=(self.host, self._workspace))
        if self.host and self._multiplies:
            was_pinned = pinning.pinned.offer(self, pinning.limit_of(self.config.options))
            if not was_pinned:
                self._expect_slower_copies()

    def _kernel_table(self, codec: Codec) -> object:
        _, codec_library = self.gpu.libraries([codec])
        return loading.kernel_table(codec_library)

    def pin(self) -> bool:
        """Pin all of the CPU's experts, or return False if the system refuses."""
        is_pinned = c_bool()
        self._runtime.moe_cuda_pin_experts(self._native, is_pinned)
        self.is_pinned = is_pinned.value
        return self.is_pinned

    def unpin(self) -> None:
        self._runtime.moe_cuda_unpin_experts(self._native)
        self.is_pinned = False
        self._expect_slower_copies()

    def could_pin(self, size: int) -> bool:
        """Return whether the system would pin that many more bytes."""
        can_pin = c_bool()
        self._runtime.moe_cuda_can_pin(self._workspace.handle, size, can_pin)
        return can_pin.value

    def _expect_slower_copies(self) -> None:
        """Increase `break_even_routes` for experts that are not pinned, and so are copied through the ring."""
        if self._route_seconds is None:
            return
        ring_seconds = self._workspace.ring_seconds
        if self.expert_bytes not in ring_seconds:
            timed_experts = rates.timed_experts(self.expert_bytes, self.on_host.slots)
            ring_seconds[self.expert_bytes] = self.copy_seconds(timed_experts)
        through_ring = rates.break_even(ring_seconds[self.expert_bytes], self._route_seconds)
        self.break_even_routes = max(self.break_even_routes, through_ring)

    @property
    def uses_host_functions(self) -> bool:
        return self._workspace.uses_host_functions

    def _read_route_counts(self, by_expert: Any, totals: Any) -> None:
        self._runtime.moe_cuda_read_route_counts(self._native, by_expert, totals)

    @property
    def upload_reads(self) -> int:
        return 1 if self.is_pinned else super().upload_reads

    def uploads_for(self, layers: Sequence[Self]) -> CudaUploads:
        return CudaUploads(self.gpu, layers, [layer._native for layer in layers])

    def streams_above(self, top_k: int) -> float:
        """Return the number of tokens above which a batch streams experts.

        With even routes, streaming gains an expert's routes over those that break even. Uneven ones gain more.
        """
        return max(LEAST_GAIN * self.break_even_routes * self.experts / top_k, self.gpu.reproducible_tokens)

    def copy_seconds(self, experts: int) -> float:
        """Return the seconds for each expert, when that many of the CPU's are copied as streaming would."""
        count = min(experts, self.on_host.slots)
        return rates.least_seconds(lambda: self._runtime.moe_cuda_time_copies(self._native, count)) / count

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
        batch = c_api.batch(self._runtime, x, ids, weights, out)
        break_even = self.break_even_routes if tokens > self.streams_above(top_k) else 0
        keeps = self._keeps(ids, route_filter) if break_even else None
        keep_count = len(keeps) if keeps else 0
        native_filter = self._native_filter(route_filter)
        stream = self.gpu.stream()
        self._runtime.moe_cuda_forward(self._native, batch, native_filter, break_even, keeps, keep_count, stream)
        for keep in keeps or ():
            if self.chooser and keep.is_kept:
                self.note_move(keep.evicted, NO_SLOT)
                self.note_move(keep.expert, keep.slot)
                self.chooser.note_kept(keep.expert, keep.slot)
        return out

    def native_call(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> Any:
        """Return a call of this layer for the runtime to make. The caller keeps the tensors alive."""
        return self._runtime.LayerCall(self._native, c_api.batch(self._runtime, x, ids, weights, out))

    def _native_filter(self, route_filter: RouteFilter) -> Any:
        native = self._runtime.RouteFilter()
        if route_filter.is_padding is not None:
            native.is_padding = cast(route_filter.is_padding.data_ptr(), POINTER(c_bool))
        if route_filter.real_rows is not None:
            native.real_rows = cast(route_filter.real_rows.data_ptr(), POINTER(c_int32))
        if route_filter.expert_map is not None:
            native.expert_map = cast(route_filter.expert_map.data_ptr(), POINTER(c_int32))
            native.mapped_experts = len(route_filter.expert_map)
        return native

    def _keeps(self, ids: torch.Tensor, route_filter: RouteFilter) -> Any:
        """Return a native array of the experts that should stay on the GPU if they are streamed, or None.

        This waits for the routes, as streaming is about to anyway.
        """
        if not self.chooser or self.gpu.is_capturing():
            return None
        filtered_ids = route_filter.apply(ids).cpu().numpy()
        is_active = (filtered_ids >= 0) & (filtered_ids < self.experts)
        routes = np.bincount(filtered_ids[is_active], minlength=self.experts)
        keeps = [(expert, self.device_experts[slot], slot) for expert, slot in self.chooser.worth_keeping(routes)]
        return c_api.array(self._runtime.Keep, keeps)


def _kernels_can_read(route_filter: RouteFilter, ids: torch.Tensor) -> bool:
    """Return whether the filter's tensors suit RouteFilter in csrc/cuda/kernels/arguments.h. Both engines' do."""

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
