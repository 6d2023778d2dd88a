"""What every GPU's back end shares: a layer whose experts are divided between the GPU and the CPU, and its check."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Sequence
from ctypes import addressof, c_int32
from typing import Any, Protocol, Self

import numpy as np
import torch

from moe_plugin.backends.base import Backend, Layer, LayerBuilder, LayerConfig, Options, Split
from moe_plugin.backends.building import build_layer, pack_and_build
from moe_plugin.backends.cpu.backend import CpuBackend
from moe_plugin.backends.cpu.experts import CpuLayer
from moe_plugin.backends.gpu import op as gpu_op
from moe_plugin.backends.gpu.uploads import NO_SLOT, VACANT, Uploads
from moe_plugin.backends.kernel_check import CHECK_TOKENS, FailedCheckError, KernelChoice, check_for, usual_kernels
from moe_plugin.backends.packing.experts import describe, to_native
from moe_plugin.backends.usage import Usage
from moe_plugin.core.routes import RouteFilter
from moe_plugin.storage.packed import PackedExperts


@dataclasses.dataclass(frozen=True)
class RouteCounts:
    """Routes since the layer was built. The CPU's share counts its own."""

    by_expert: np.ndarray  # wherever they ran
    resident: int
    inactive: int
    streamed: int = 0


class StreamedExpertChooser(Protocol):
    """Chooses among the experts that a prompt brings to the GPU anyway."""

    def worth_keeping(self, routes: np.ndarray) -> list[tuple[int, int]]:
        """Takes the prompt's routes to each expert. Returns experts, each with the slot that it should take."""

    def note_kept(self, expert: int, slot: int) -> None: ...


class GpuLayer(Layer):
    """Its `device_experts` change through `uploads_for`, and through its `chooser` if it has one."""

    chooser: StreamedExpertChooser | None = None
    top_k = 1  # of its latest call

    def __init__(
        self, builder: LayerBuilder, on_host: PackedExperts, to_upload: PackedExperts, device_experts: Sequence[int]
    ) -> None:
        super().__init__(builder, on_host, device_experts)
        for_host = dataclasses.replace(self.config, options=self.backend.options_on_host(self.config.options))
        self.host = CpuLayer(CpuBackend.open().prepare(for_host), on_host) if on_host.experts else None
        every, source, slot_of = range(self.experts), to_native(to_upload), {e: s for s, e in enumerate(device_experts)}
        maps = {
            "uploaded_slots": to_upload.slots_of(device_experts),
            "device_slots": [slot_of.get(expert, -1) for expert in every],
            "host_slots": on_host.slots_of(-1 if expert in slot_of else expert for expert in every),
        }
        self._upload(
            computation=self._computation(),
            to_upload=addressof(source),
            on_host=self.host and addressof(self.host.native),
            **{name: (c_int32 * len(slots))(*slots) for name, slots in maps.items()},
        )
        for expert in device_experts:
            on_host.note_on_gpu(expert, True)
        self._handle_tensor = gpu_op.register(self)

    def _forward(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, route_filter: RouteFilter
    ) -> torch.Tensor:
        return gpu_op.experts(x, ids, weights, self._handle_tensor, *route_filter)

    def run(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, route_filter: RouteFilter) -> torch.Tensor:
        """The body of the torch op."""
        gpu_op.check(x, ids, weights, self.backend.device, self.config.width)
        if not ids.numel():
            return x.new_zeros(x.shape)
        self.top_k = ids.shape[1]
        return self._run(x, ids, weights, route_filter)

    def usage(self) -> Usage:
        counts, on_cpu = self.route_counts(), self.host.usage() if self.host else Usage()
        # The CPU takes the GPU's routes for inactive ones.
        return dataclasses.replace(
            on_cpu, gpu_routes=counts.resident, streamed_routes=counts.streamed, inactive_routes=counts.inactive
        )

    @property
    def upload_reads(self) -> int:
        """How often an upload's bytes cross RAM's bus. Through a buffer they are read, written and read again."""
        return 3

    def note_move(self, expert: int, slot: int) -> None:
        """Follows a change of the device's maps."""
        if slot == NO_SLOT:
            self.device_experts[self.device_experts.index(expert)] = VACANT
        else:
            self.device_experts[slot] = expert
        self.on_host.note_on_gpu(expert, slot != NO_SLOT)

    @abstractmethod
    def _upload(self, **fields: Any) -> None:
        """Creates the native layer, from the fields that every GPU's spec has."""

    @abstractmethod
    def _run(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, route_filter: RouteFilter
    ) -> torch.Tensor: ...

    @abstractmethod
    def route_counts(self) -> RouteCounts:
        """Any thread may ask, at any time. It waits for nothing, so it may lack calls that are under way."""

    @abstractmethod
    def uploads_for(self, layers: Sequence[Self]) -> Uploads:
        """For layers of the same device, which all adapt."""


def check_kernels(
    like: LayerConfig,
    split: Split,
    prepare: Callable[[LayerConfig, Split], LayerBuilder],
    parts: Sequence[int],
    remedy: str,
) -> None:
    """Check the kernels of such a layer against float64: with the whole batch, and in `parts` of other sizes."""
    check = check_for(KernelChoice.of(like, like.options))
    config = describe(check.definition, like.tier, dataclasses.replace(like.options, poison=True))
    builder = prepare(config, Split.FIXED if split is Split.ADAPTING else split)
    layer = pack_and_build(builder, check.definition, experts_for_check(config.experts, split))
    check.verify(layer, (CHECK_TOKENS, *parts), remedy)


def experts_for_check(experts: int, split: Split, first: int = 0) -> range:
    """Return those that the GPU holds in a check: all, none, or every second one from `first` on."""
    if split is Split.NONE:
        return range(experts)
    return range(0) if split is Split.HAND_OFF_ONLY else range(first, experts, 2)


def try_usual_kernels(backend: Backend) -> str:
    """Checks the int4 kernels for `moe-plugin doctor`, and raises PluginError if they fail."""
    definition = check_for(usual_kernels()).definition
    layer = build_layer(backend, definition, Options(threads=2, batch_tokens=CHECK_TOKENS), [0])
    if layer.failed_check:
        raise FailedCheckError(layer.failed_check)
    return "its int4 kernel and the hand-off to the CPU agree with the reference"
