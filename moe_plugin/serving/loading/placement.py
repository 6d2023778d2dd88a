"""Decides, before any weight is read, which of a worker's experts its GPU holds."""

import contextlib
from collections.abc import Iterator, Sequence
from fractions import Fraction

from moe_plugin.backends import registry
from moe_plugin.backends.base import Backend, Split
from moe_plugin.backends.kernel_check import FailedCheckError
from moe_plugin.engines.workload import BUFFERS, MARGIN, MARGIN_BYTES, PAGE_TABLES, certain_needs
from moe_plugin.serving.engine_device import WITHOUT_CUDA_KERNELS, EngineDevice
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.serving.served_layer import ServedLayer
from moe_plugin.util.amounts import Amount
from moe_plugin.util.budget import Budget, spread
from moe_plugin.util.errors import BuildError, LostDeviceError, OutOfMemoryError, PluginError
from moe_plugin.util.log import format_bytes, log

_WITHOUT_GPU_KERNELS = "the GPU holds no experts and gives long prompts no help, so the server is slower, because %s"


class Placer:
    """Gives each layer its back end and its count of experts on the GPU.

    With `cpu` placement, an engine on CUDA still needs the back end, for its graphs and its long prompts. Where the
    back end has no mode that passes its check, this steps down to no experts on the GPU, and then to no graphs.
    """

    def __init__(self, settings: Settings, engine: EngineDevice) -> None:
        self._settings, self._engine = settings, engine
        self.backend = registry.open_backend("", registry.HOST)
        if settings.placement != "cpu" or engine.is_cuda:
            with self._falling_back():
                self.backend = registry.open_backend("--moe-device", settings.device)

    def place(self, layers: Sequence[ServedLayer]) -> None:
        """Takes those that are not placed yet. Every device buffer but the experts' own exists afterwards."""
        if not (layers := [layer for layer in layers if not layer.builder]):
            return
        if self.backend.is_gpu:
            self._require_room_for_the_engine(self.backend, layers)  # or our buffers would fail first, and say less
            with self._falling_back():
                self._place_or_only_hand_off(self.backend, layers)
        if self.backend.is_gpu:
            return self._require_room_for_the_engine(self.backend, layers)
        for layer in layers:
            layer.place(self.backend, 0, adapts=False)

    def _remedy(self) -> str:
        """What the user can do about a GPU that has too little room."""
        if not self._is_shared:
            return "Free some of its memory."
        return (
            f"Lower {self._engine.flags_for_room}, or run `moe-plugin plan` on the model, which lists what would fit: "
            "dense weights or a KV cache in fp8, or more GPUs."
        )

    @property
    def _is_shared(self) -> bool:
        return self._engine.is_cuda and self._settings.uses_engines_gpu

    def _require_room_for_the_engine(self, device: Backend, layers: Sequence[ServedLayer]) -> None:
        """The engine would find out too, but only after it has read every weight."""
        if not self._is_shared or layers[0].shard.is_draft:
            return
        try:
            engine = certain_needs(self._engine.needs(), self._engine.needs_whole_cache)
        except ValueError:  # of a config that only the engine understands
            return
        experts = sum(layer.gpu_experts * layer.config.expert_bytes for layer in layers)
        page_tables = _page_table_bytes(device, layers)
        if (budget := Budget(device.free_bytes(), {"experts": experts, PAGE_TABLES: page_tables, **engine})).short:
            fewer = "Use --moe-placement hybrid with a smaller --moe-gpu-experts. " if experts else ""
            raise OutOfMemoryError(
                f"moe-plugin: the server would not start on {device.name}, even at the lowest estimate: {budget}. "
                f"{fewer}{self._remedy()}"
            )

    @contextlib.contextmanager
    def _falling_back(self) -> Iterator[None]:
        """Leave the GPU to the engine if the block fails, unless the user has asked for what failed."""
        try:
            yield
        except PluginError as error:
            # With `cpu`, the GPU is only a help, so even a lack of room on it is no reason to stop.
            has_way_round = isinstance(error, FailedCheckError | BuildError) or self._settings.placement == "cpu"
            if not has_way_round or isinstance(error, LostDeviceError):
                raise type(error)(f"moe-plugin: {error}") from error
            self._settings.require_none_forcing_the_gpu(error)
            log.warning(WITHOUT_CUDA_KERNELS if self._is_shared else _WITHOUT_GPU_KERNELS, error)
            self._engine.turn_off_graphs()
            self.backend = registry.open_backend("", registry.HOST)

    def _place_or_only_hand_off(self, device: Backend, layers: Sequence[ServedLayer]) -> None:
        """If the formats' kernels fail, the GPU can still call the CPU, which keeps the engine's graphs."""
        try:
            self._place_on(device, layers)
        except (FailedCheckError, BuildError) as error:
            if self._settings.option_forcing_gpu_kernels or not device.has_graphs:
                raise
            log.warning(_WITHOUT_GPU_KERNELS, error)
            for layer in layers:
                layer.builder = device.prepare(layer.config, Split.HAND_OFF_ONLY)
                layer.gpu_experts = 0

    def _place_on(self, device: Backend, layers: Sequence[ServedLayer]) -> None:
        sizes = [layer.config.expert_bytes for layer in layers]
        is_automatic = self._settings.placement == "hybrid" and self._settings.gpu_experts == "auto"
        counts = self._counts_that_fit(device, layers, sizes) if is_automatic else self._counts(layers, sizes)
        before = device.free_bytes()
        for layer, count in zip(layers, counts, strict=True):
            layer.place(device, count, self._settings.adapts)
        self._engine.draft_vram.size += device.free_bytes() - before  # layers that are whole need fewer buffers
        needed, free = sum(count * size for count, size in zip(counts, sizes, strict=True)), device.free_bytes()
        if needed > free:
            shard = layers[0].shard
            most = free // sum(sizes) * shard.total_experts // len(shard.expert_ids)
            raise OutOfMemoryError(
                f"the GPU's experts need {format_bytes(needed)}, but {device.name} has {format_bytes(free)} free. At "
                f"most {most} a layer fit, and the KV cache needs room too: use --moe-placement hybrid with a smaller "
                "--moe-gpu-experts."
            )

    def _counts_that_fit(self, device: Backend, layers: Sequence[ServedLayer], sizes: Sequence[int]) -> list[int]:
        before, room, is_draft = device.free_bytes(), self._engine.draft_vram, layers[0].shard.is_draft
        for layer in layers:
            layer.place(device, 0, self._settings.adapts)  # allocates our buffers
        ours = {
            BUFFERS: before - device.free_bytes(),
            PAGE_TABLES: _page_table_bytes(device, layers),
        }
        leaves_room = not is_draft and (self._is_shared or self._engine.is_rocm)
        try:
            engine, draft_layers = (self._engine.needs(), self._engine.draft_layers()) if leaves_room else ({}, 0)
        except ValueError as error:
            raise PluginError(
                f"--moe-gpu-experts auto cannot tell from the model's config what the engine will need: {error}. "
                "Give a count for each layer, a share or a size instead."
            ) from error
        budget = Budget(room.size, ours) if is_draft else Budget(before, {**ours, **engine, MARGIN: MARGIN_BYTES})
        # A draft's layers get their share as if they were like the model's last, as those that predict tokens are.
        limits = [len(layer.shard.expert_ids) for layer in layers]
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
        shards = [layer.shard for layer in layers]
        if amount.unit == "bytes":  # a draft model is loaded when they have been spent
            return spread(
                int(amount.value), sizes, [0 if shard.is_draft else len(shard.expert_ids) for shard in shards]
            )
        if amount.unit == "share":
            return [int(amount.value * len(shard.expert_ids)) for shard in shards]
        if amount.value > (most := max(shard.total_experts for shard in shards)) and not shards[0].is_draft:
            raise PluginError(f"--moe-gpu-experts is {amount.value}, but a layer has {most} experts. Lower it.")
        return [int(min(amount.value / shard.total_experts, Fraction(1)) * len(shard.expert_ids)) for shard in shards]


def _page_table_bytes(device: Backend, layers: Sequence[ServedLayer]) -> int:
    on_host = sum(layer.host_bytes for layer in layers)
    return device.page_table_bytes(min(on_host, device.pinnable_bytes(layers[0].config.options)))
