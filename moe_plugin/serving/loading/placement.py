"""Decides, before any weight is read, which of a worker's experts its GPU holds."""

import contextlib
from collections.abc import Iterator, Sequence
from fractions import Fraction

from moe_plugin.backends import registry
from moe_plugin.backends.base import Backend, Options, Split
from moe_plugin.backends.checks.tolerance import FailedCheckError
from moe_plugin.backends.engine_gpu import EngineGpu
from moe_plugin.engines.workload import BUFFERS, PAGE_TABLES, certain_needs, with_margin
from moe_plugin.serving.engine_device import WITHOUT_CUDA_KERNELS, EngineDevice
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.serving.layer_stages import DeclaredLayer, PlacedLayer
from moe_plugin.util.amounts import Amount
from moe_plugin.util.budget import Budget, Needs, spread
from moe_plugin.util.errors import BuildError, LostDeviceError, OutOfMemoryError, PluginError
from moe_plugin.util.log import format_bytes, log

_WITHOUT_GPU_KERNELS = "the GPU holds no experts and gives long prompts no help, so the server is slower, because %s"


class Placer:
    """Gives each layer its back end and its count of experts on the GPU.

    With `cpu` placement, an engine on CUDA still needs the back end, for its graphs and its long prompts. Where the
    back end has no mode that passes its check, this steps down to no experts on the GPU, and then to no graphs.
    """

    def __init__(self, settings: Settings, engine: EngineDevice) -> None:
        self._settings = settings
        self._engine = engine
        self.backend = registry.open_backend("", registry.HOST)
        if settings.placement != "cpu" or engine.is_cuda:
            with self._falling_back():
                self.backend = registry.open_backend("--moe-device", settings.device)

    def place(self, layers: Sequence[DeclaredLayer]) -> list[PlacedLayer]:
        """Return the layers with their places. Every device buffer but the experts' own exists afterwards."""
        device = self.backend
        if device.is_gpu:
            # Checked first, since our own buffers would otherwise fail with a less helpful error.
            self._require_room_for_the_engine(device, layers, 0, sum(layer.most_host_bytes for layer in layers))
            with self._falling_back():
                placed = self._place_or_only_hand_off(device, layers)
        if not self.backend.is_gpu:  # from the start, or after stepping down
            return [PlacedLayer.on(self.backend, layer, 0, adapts=False) for layer in layers]
        on_device = sum(layer.device_bytes for layer in placed)
        self._require_room_for_the_engine(device, layers, on_device, sum(layer.host_bytes for layer in placed))
        return placed

    def _remedy(self) -> str:
        """Return what the user can do about a GPU that has too little room."""
        if not self._is_shared:
            return "Free some of its memory."
        return (
            f"Lower {self._engine.flags_for_room}, or run `moe-plugin plan` on the model, which lists what would fit: "
            "smaller dense weights, a KV cache in fp8, or more GPUs."
        )

    @property
    def _is_shared(self) -> bool:
        """Whether the experts' GPU is the engine's own."""
        return self._engine.is_cuda and self._settings.uses_engines_gpu

    def _require_room_for_the_engine(
        self, device: Backend, layers: Sequence[DeclaredLayer], experts: int, host_bytes: int
    ) -> None:
        """Raise if the engine would not fit beside that many bytes of experts, before it has read any weight."""
        if not self._is_shared or layers[0].shard.is_draft:
            return
        try:
            engine = certain_needs(self._engine.needs(), self._engine.needs_whole_cache)
        except ValueError:  # of a config that only the engine understands
            return
        page_tables = _page_table_bytes(device, host_bytes, layers[0].config.options)
        budget = Budget(device.free_bytes(), {"experts": experts, PAGE_TABLES: page_tables, **engine})
        if budget.short:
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
            can_step_down = isinstance(error, FailedCheckError | BuildError) or self._settings.placement == "cpu"
            if not can_step_down or isinstance(error, LostDeviceError):
                raise type(error)(f"moe-plugin: {error}") from error
            self._settings.require_none_forcing_the_gpu(error)
            log.warning(WITHOUT_CUDA_KERNELS if self._is_shared else _WITHOUT_GPU_KERNELS, error)
            self._engine.turn_off_graphs()
            self.backend = registry.open_backend("", registry.HOST)

    def _place_or_only_hand_off(self, device: Backend, layers: Sequence[DeclaredLayer]) -> list[PlacedLayer]:
        """Place the layers on a GPU. If its kernels fail, it only calls the CPU, which keeps the engine's graphs."""
        try:
            return self._place_on(device, layers)
        except (FailedCheckError, BuildError) as error:
            if self._settings.option_forcing_gpu_kernels or not isinstance(device, EngineGpu):
                raise
            log.warning(_WITHOUT_GPU_KERNELS, error)
        return [PlacedLayer(layer, device.prepare(layer.config, Split.HAND_OFF_ONLY)) for layer in layers]

    def _place_on(self, device: Backend, layers: Sequence[DeclaredLayer]) -> list[PlacedLayer]:
        """Give each layer its count of experts on the GPU, or raise if they do not fit."""
        adapts = self._settings.adapts
        trial: list[PlacedLayer] = []
        if self._settings.placement == "hybrid" and self._settings.gpu_experts == "auto":
            free_at_first = device.free_bytes()
            trial = [PlacedLayer.on(device, layer, 0, adapts) for layer in layers]  # allocates our buffers
            counts = self._counts_that_fit(device, layers, free_at_first)
        else:
            counts = self._chosen_counts(layers)
        before = device.free_bytes()
        placed = [PlacedLayer.on(device, layer, count, adapts) for layer, count in zip(layers, counts, strict=True)]
        del trial  # frees the buffers that only split layers need, if none is split
        free = device.free_bytes()
        self._engine.draft_vram.size += free - before
        needed = sum(layer.device_bytes for layer in placed)
        if needed > free:
            shard = layers[0].shard
            most = free // sum(_expert_sizes(layers)) * shard.total_experts // len(shard.expert_ids)
            raise OutOfMemoryError(
                f"the GPU's experts need {format_bytes(needed)}, but {device.name} has {format_bytes(free)} free. At "
                f"most {most} a layer fit, and the KV cache needs room too: use --moe-placement hybrid with a smaller "
                "--moe-gpu-experts."
            )
        return placed

    def _counts_that_fit(self, device: Backend, layers: Sequence[DeclaredLayer], free_at_first: int) -> list[int]:
        """Return the most experts of each layer that leave the engine what it needs."""
        is_draft = layers[0].shard.is_draft
        draft_vram = self._engine.draft_vram
        host_bytes = sum(layer.most_host_bytes for layer in layers)
        ours = {
            BUFFERS: free_at_first - device.free_bytes(),
            PAGE_TABLES: _page_table_bytes(device, host_bytes, layers[0].config.options),
        }
        if is_draft:
            budget = Budget(draft_vram.size, ours)
            draft_layers = 0
        else:
            engine, draft_layers = self._needs_of_the_engine()
            budget = Budget(free_at_first, {**ours, **with_margin(engine)})
        # A draft's layers get their share as if they were like the model's last, as MTP layers are.
        sizes = _expert_sizes(layers)
        limits = [len(layer.shard.expert_ids) for layer in layers]
        shares = spread(budget.left, sizes + sizes[-1:] * draft_layers, limits + limits[-1:] * draft_layers)
        counts = shares[: len(layers)]
        draft_vram.size = budget.left - sum(count * size for count, size in zip(counts, sizes, strict=True))
        whose = "the draft's experts" if is_draft else "experts"
        log.info(
            "room for %s on %s: %s, which holds %.1f a layer", whose, device.name, budget, sum(counts) / len(counts)
        )
        if not any(counts) and not is_draft:
            log.warning("%s has no room for experts, so the CPU runs them all. %s", device.name, self._remedy())
        return counts

    def _needs_of_the_engine(self) -> tuple[Needs, int]:
        """Return what the engine will yet allocate on the experts' GPU, and the number of its draft's MoE layers."""
        if not (self._is_shared or self._engine.is_rocm):
            return {}, 0
        try:
            return self._engine.needs(), self._engine.draft_layers()
        except ValueError as error:
            raise PluginError(
                f"--moe-gpu-experts auto cannot tell from the model's config what the engine will need: {error}. "
                "Give a count for each layer, a share or a size instead."
            ) from error

    def _chosen_counts(self, layers: Sequence[DeclaredLayer]) -> list[int]:
        """Return the counts that the settings ask for. With expert parallelism, each rank takes its part of them."""
        if self._settings.placement == "hybrid":
            amount = Amount.parse(self._settings.gpu_experts)
        else:
            amount = Amount(Fraction(1 if self._settings.placement == "gpu" else 0), "share")
        shards = [layer.shard for layer in layers]
        if amount.unit == "bytes":  # a draft model is loaded when they have been spent
            limits = [0 if shard.is_draft else len(shard.expert_ids) for shard in shards]
            return spread(int(amount.value), _expert_sizes(layers), limits)
        if amount.unit == "share":
            return [int(amount.value * len(shard.expert_ids)) for shard in shards]
        most = max(shard.total_experts for shard in shards)
        if amount.value > most and not shards[0].is_draft:
            raise PluginError(f"--moe-gpu-experts is {amount.value}, but a layer has {most} experts. Lower it.")
        return [int(min(amount.value / shard.total_experts, Fraction(1)) * len(shard.expert_ids)) for shard in shards]


def _expert_sizes(layers: Sequence[DeclaredLayer]) -> list[int]:
    return [layer.config.expert_bytes for layer in layers]


def _page_table_bytes(device: Backend, host_bytes: int, options: Options) -> int:
    """Return the VRAM that it takes to map as much of that RAM as may be pinned."""
    if not isinstance(device, EngineGpu):
        return 0
    return device.page_table_bytes(min(host_bytes, device.pinnable_bytes(options)))
