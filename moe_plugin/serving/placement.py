"""Decides, before any weight is read, which of a worker's experts its GPU holds."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from moe_plugin.amounts import Amount
from moe_plugin.cuda import workspace
from moe_plugin.device.interface import Device
from moe_plugin.device.opening import open_device
from moe_plugin.errors import OutOfMemoryError, PluginError
from moe_plugin.log import format_bytes, log
from moe_plugin.planning.budget import Budget, Needs, spread
from moe_plugin.planning.engine_needs import BUFFERS, MARGIN, MARGIN_BYTES, PAGE_TABLES, certain_needs
from moe_plugin.serving.served_layer import ServedLayer
from moe_plugin.settings import Settings

WITHOUT_CUDA_KERNELS = (
    "CUDA graphs are off, every MoE layer waits for its copies to and from the CPU, and long prompts get no help from "
    "the GPU, because %s"
)


@dataclass
class Room:
    """VRAM that a model leaves for the experts of its draft, which is loaded after it."""

    size: int = 0


@dataclass(frozen=True)
class EngineDevice:
    """How the engine runs the rest of the model."""

    is_cuda: bool = False
    flag_for_no_graphs: str | None = None  # if it will capture graphs
    max_batch_tokens: int | None = None
    needs: Callable[[], Needs] = dict  # what it will yet allocate on its GPU, once the model is declared
    needs_whole_cache: bool = False  # it does not start with less KV cache than that
    flags_for_room: str = ""  # those to lower, so that it needs less
    draft_layers: Callable[[], int] = int  # that have experts
    room_for_draft: Room = field(default_factory=Room)


class Placer:
    """With `cpu` placement, an engine on CUDA still needs the back end, for its graphs and its long prompts."""

    def __init__(self, settings: Settings, engine: EngineDevice) -> None:
        self._settings, self._engine = settings, engine
        self.gpu: Device | None = None
        if engine.max_batch_tokens:
            workspace.expect_batches_of(engine.max_batch_tokens)
        if settings.placement != "cpu" or engine.is_cuda:
            with self._falling_back():
                self.gpu = open_device("--moe-device", settings.device)

    def place(self, layers: Sequence[ServedLayer]) -> None:
        """Every device buffer but the experts' own exists afterwards."""
        if self.gpu and layers:
            self._require_room_for_the_engine(self.gpu, layers)  # or our buffers would fail first, and say less
            with self._falling_back():
                self._place_on(self.gpu, layers)
        if not self.gpu:
            for layer in layers:
                layer.place(None, 0)
        elif layers:
            self._require_room_for_the_engine(self.gpu, layers)

    def _remedy(self) -> str:
        """For a GPU that has too little room."""
        if not self._is_shared:
            return "Free some of its memory."
        return (
            f"Lower {self._engine.flags_for_room}, or run `moe-plugin plan` on the model, which lists what would fit: "
            "dense weights or a KV cache in fp8, or more GPUs."
        )

    @property
    def _is_shared(self) -> bool:
        return self._engine.is_cuda and self._settings.device == "cuda"

    def _require_room_for_the_engine(self, device: Device, layers: Sequence[ServedLayer]) -> None:
        """The engine would find out too, but only after it has read every weight."""
        if not self._is_shared or layers[0].spec.is_draft:
            return
        try:
            engine = certain_needs(self._engine.needs(), self._engine.needs_whole_cache)
        except ValueError:  # of a config that only the engine understands
            return
        experts = sum(layer.gpu_experts * layer.expert_bytes(device) for layer in layers if layer.gpu_experts)
        page_tables = device.cost_of_host_experts(sum(layer.host_bytes for layer in layers))
        if (budget := Budget(device.free_bytes(), {"experts": experts, PAGE_TABLES: page_tables, **engine})).short:
            fewer = "Use --moe-placement hybrid with a smaller --moe-gpu-experts. " if experts else ""
            raise OutOfMemoryError(
                f"moe-plugin: the server would not start on {device.name}, even at the lowest estimate: {budget}. "
                f"{fewer}{self._remedy()}"
            )

    @contextlib.contextmanager
    def _falling_back(self) -> Iterator[None]:
        try:
            yield
        except PluginError as error:
            if self._settings.placement != "cpu":
                raise type(error)(f"moe-plugin: {error}") from error
            if flag := self._engine.flag_for_no_graphs:
                raise type(error)(f"moe-plugin: {error} Or serve without CUDA graphs: add {flag}.") from error
            log.warning(WITHOUT_CUDA_KERNELS, error)
            self.gpu = None

    def _place_on(self, device: Device, layers: Sequence[ServedLayer]) -> None:
        sizes = [layer.expert_bytes(device) for layer in layers]
        is_automatic = self._settings.placement == "hybrid" and self._settings.gpu_experts == "auto"
        counts = self._counts_that_fit(device, layers, sizes) if is_automatic else self._counts(layers, sizes)
        before = device.free_bytes()
        for layer, count in zip(layers, counts, strict=True):
            layer.place(device, count)
        self._engine.room_for_draft.size += device.free_bytes() - before  # layers that are whole need fewer buffers
        needed, free = sum(count * size for count, size in zip(counts, sizes, strict=True)), device.free_bytes()
        if needed > free:
            spec = layers[0].spec
            most = free // sum(sizes) * spec.total_experts // len(spec.expert_ids)
            raise OutOfMemoryError(
                f"the GPU's experts need {format_bytes(needed)}, but {device.name} has {format_bytes(free)} free. At "
                f"most {most} a layer fit, and the KV cache needs room too: use --moe-placement hybrid with a smaller "
                "--moe-gpu-experts."
            )

    def _counts_that_fit(self, device: Device, layers: Sequence[ServedLayer], sizes: Sequence[int]) -> list[int]:
        before, room, is_draft = device.free_bytes(), self._engine.room_for_draft, layers[0].spec.is_draft
        for layer in layers:
            layer.place(device, 0)  # allocates our buffers
        ours = {
            BUFFERS: before - device.free_bytes(),
            PAGE_TABLES: device.cost_of_host_experts(sum(layer.planned_bytes for layer in layers)),
        }
        try:
            engine, draft_layers = (
                (self._engine.needs(), self._engine.draft_layers()) if not is_draft and self._is_shared else ({}, 0)
            )
        except ValueError as error:
            raise PluginError(
                f"--moe-gpu-experts auto cannot tell from the model's config what the engine will need: {error}. "
                "Give a count for each layer, a share or a size instead."
            ) from error
        budget = Budget(room.size, ours) if is_draft else Budget(before, {**ours, **engine, MARGIN: MARGIN_BYTES})
        # A draft's layers get their share as if they were like the model's last, as those that predict tokens are.
        limits = [len(layer.spec.expert_ids) for layer in layers]
        shares = spread(budget.left, [*sizes, *[sizes[-1]] * draft_layers], limits + limits[-1:] * draft_layers)
        counts = shares[: len(layers)]
        room.size = budget.left - sum(count * size for count, size in zip(counts, sizes, strict=True))
        whose, mean = "the draft's experts" if is_draft else "experts", sum(counts) / len(counts)
        log.info("room for %s on %s: %s, which holds %.1f a layer", whose, device.name, budget, mean)
        if not any(counts) and not is_draft:
            log.warning("%s has no room for experts, so the CPU runs them all. %s", device.name, self._remedy())
        return counts

    def _counts(self, layers: Sequence[ServedLayer], sizes: Sequence[int]) -> list[int]:
        """A count or a share is of the whole model, so with expert parallelism each rank takes its part of it."""
        if self._settings.placement == "hybrid":
            amount = Amount.parse(self._settings.gpu_experts)
        else:
            amount = Amount(Fraction(self._settings.placement == "gpu"), "share")
        specs = [layer.spec for layer in layers]
        if amount.unit == "bytes":  # a draft model is loaded when they have been spent
            return spread(int(amount.value), sizes, [0 if spec.is_draft else len(spec.expert_ids) for spec in specs])
        if amount.unit == "share":
            return [int(amount.value * len(spec.expert_ids)) for spec in specs]
        if amount.value > (most := max(spec.total_experts for spec in specs)) and not specs[0].is_draft:
            raise PluginError(f"--moe-gpu-experts is {amount.value}, but a layer has {most} experts. Lower it.")
        return [int(min(amount.value / spec.total_experts, Fraction(1)) * len(spec.expert_ids)) for spec in specs]
