"""A layer whose experts are divided between a GPU and the CPU."""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from ctypes import addressof, c_int32
from typing import Any, Protocol, Self

import numpy as np
import torch

from moe_plugin.backends.base import Layer, LayerBuilder
from moe_plugin.backends.cpu.backend import CpuBackend
from moe_plugin.backends.cpu.experts import CpuLayer
from moe_plugin.backends.gpu import ops
from moe_plugin.backends.gpu.uploads import NO_SLOT, VACANT, Uploads
from moe_plugin.backends.packing.experts import to_native
from moe_plugin.backends.usage import Usage
from moe_plugin.core.routes import RouteFilter
from moe_plugin.jit.c_api import array
from moe_plugin.storage.packed import PackedExperts


@dataclasses.dataclass(frozen=True)
class RouteCounts:
    """Routes since the layer was built. The CPU's share counts its own."""

    by_expert: np.ndarray  # wherever they ran
    resident: int
    inactive: int
    streamed: int


class StreamedExpertChooser(Protocol):
    """Chooses which of the experts that a prompt streams through the GPU should stay there."""

    def worth_keeping(self, routes: np.ndarray) -> list[tuple[int, int]]:
        """Return the experts that should stay, each with its slot, given the prompt's routes to each expert."""

    def note_kept(self, expert: int, slot: int) -> None: ...


class GpuLayer(Layer):
    """A layer on a GPU. Its `device_experts` change through `uploads_for`, and through its `chooser` if it has one."""

    chooser: StreamedExpertChooser | None = None
    top_k = 1  # of its latest call

    def __init__(
        self,
        builder: LayerBuilder,
        on_host: PackedExperts,
        to_upload: PackedExperts,
        device_experts: Sequence[int],
        runtime: Any,
    ) -> None:
        """Build the CPU's share, and upload the GPU's through that runtime."""
        super().__init__(builder, on_host, device_experts, is_stored=bool(on_host.cache or to_upload.cache))
        self._runtime = runtime
        for_host = dataclasses.replace(self.config, options=self.backend.options_on_host(self.config.options))
        self.host = CpuLayer(CpuBackend.open().prepare(for_host), on_host) if on_host.experts else None
        every = range(self.experts)
        source = to_native(to_upload)
        slot_of = {expert: slot for slot, expert in enumerate(device_experts)}
        self._upload(
            computation=self._computation(runtime),
            to_upload=addressof(source),
            on_host=addressof(self.host.native) if self.host else None,
            uploaded_slots=array(c_int32, to_upload.slots_of(device_experts)),
            device_slots=array(c_int32, (slot_of.get(expert, NO_SLOT) for expert in every)),
            host_slots=array(c_int32, on_host.slots_of(-1 if expert in slot_of else expert for expert in every)),
        )
        for expert in device_experts:
            on_host.note_on_gpu(expert, True)
        self._handle_tensor = ops.register(self)

    def _forward(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, route_filter: RouteFilter
    ) -> torch.Tensor:
        return ops.experts(x, ids, weights, self._handle_tensor, *route_filter)

    def run_experts(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, route_filter: RouteFilter
    ) -> torch.Tensor:
        """Check the tensors and run the layer. This is the body of its torch op."""
        tokens, _ = ids.shape
        are_on_device = x.device == ids.device == weights.device == self.backend.device
        have_shapes = x.shape == (tokens, self.config.width) and weights.shape == ids.shape
        have_types = x.is_floating_point() and weights.is_floating_point() and not ids.is_floating_point()
        ops.require_suitable(are_on_device and have_shapes and have_types)
        if not ids.numel():
            return x.new_zeros(x.shape)
        self.top_k = ids.shape[1]
        return self._run(x, ids, weights, route_filter)

    def route_counts(self) -> RouteCounts:
        """Return the counts so far. Any thread may ask, and calls that are under way may be missing."""
        by_expert = np.empty(self.experts, np.int64)
        totals = self._runtime.RouteTotals()
        self._read_route_counts(np.ctypeslib.as_ctypes(by_expert), totals)
        return RouteCounts(by_expert, totals.resident, totals.inactive, totals.streamed)

    def usage(self) -> Usage:
        counts = self.route_counts()
        on_cpu = self.host.usage() if self.host else Usage()
        # The CPU takes the GPU's routes for inactive ones.
        return dataclasses.replace(
            on_cpu, gpu_routes=counts.resident, streamed_routes=counts.streamed, inactive_routes=counts.inactive
        )

    @property
    def upload_reads(self) -> int:
        """How often an upload's bytes cross RAM's bus. Through a buffer they are read, written and read again."""
        return 3

    def note_move(self, expert: int, slot: int) -> None:
        """Record that the device has given an expert that slot, or has returned it to the CPU."""
        if slot == NO_SLOT:
            self.device_experts[self.device_experts.index(expert)] = VACANT
        else:
            self.device_experts[slot] = expert
        self.on_host.note_on_gpu(expert, slot != NO_SLOT)

    @abstractmethod
    def _upload(self, **fields: Any) -> None:
        """Create the native layer, from the fields that every GPU's spec has."""

    @abstractmethod
    def _run(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, route_filter: RouteFilter
    ) -> torch.Tensor: ...

    @abstractmethod
    def _read_route_counts(self, by_expert: Any, totals: Any) -> None:
        """Fill in a native array and a native RouteTotals."""

    @abstractmethod
    def uploads_for(self, layers: Sequence[Self]) -> Uploads:
        """Return what moves the experts of these layers, which are on one device and all adapt."""
