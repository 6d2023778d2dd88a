"""Takes over a worker's MoE layers while its model loads."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from moe_plugin.backends import registry
from moe_plugin.backends.native import runtime
from moe_plugin.checkpoint.location import Location
from moe_plugin.host import cores
from moe_plugin.serving.engine_device import EngineDevice
from moe_plugin.serving.frontend import batch_invariance, hosts
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.serving.loading.loader import Loader
from moe_plugin.serving.stand_in import StandIn
from moe_plugin.serving.telemetry.monitor import Monitor
from moe_plugin.util.errors import OutOfMemoryError, PluginError
from moe_plugin.util.log import log


class Worker(Protocol):
    """What an adapter tells the plugin of one of its engine's workers."""

    @property
    def settings(self) -> dict[str, Any]: ...

    def model_name(self) -> str: ...

    def location(self) -> Location: ...

    def may_hold_only_dense_layers(self) -> bool:
        """Return whether it may have no MoE layer, as a pipeline stage or a draft model may."""

    def place_on_host(self) -> tuple[int, int]:
        """Return this worker's index among those on its host, and their number."""

    def pipeline(self) -> cores.Pipeline:
        """Return how its replica's workers on this host form stages."""

    def spans_hosts(self) -> bool:
        """Return whether its ranks were started on several hosts, each with flags of its own."""

    def may_sleep(self) -> bool: ...

    def is_batch_invariant(self) -> bool:
        """Return whether the user has asked the engine for numbers that do not depend on the batch."""

    def flag_against_memory_operations(self) -> str | None:
        """Return the engine's option, if any, with which it cannot take a graph that has stream memory operations."""

    def loading_group(self) -> torch.distributed.ProcessGroup:
        """Return the ranks that load this model, as a group that works on the CPU."""

    def turn_off_graphs(self) -> None:
        """Have this worker's engine capture no CUDA graph. It is called before `load_model` returns."""

    def engine_device(self) -> EngineDevice: ...

    def replacing_moe_methods(
        self, loader: Loader, declared: Callable[[torch.nn.Module], None]
    ) -> contextlib.AbstractContextManager[None]:
        """Return a context that hands `loader` every MoE layer, and calls `declared` with each model."""


@contextlib.contextmanager
def taking_over(worker: Worker, monitor: Monitor) -> Iterator[None]:
    """Take over the MoE layers of the models that the engine loads in this context, and attach the monitor."""
    rank, ranks = worker.place_on_host()
    settings = _settings_of(worker)
    wants_no_graphs = threading.Event()
    engine = dataclasses.replace(
        worker.engine_device(), turn_off_graphs=wants_no_graphs.set, is_batch_invariant=worker.is_batch_invariant()
    )
    if worker.spans_hosts():
        hosts.require_agreement(settings)
    batch = {"batch_tokens": engine.max_batch_tokens} if engine.max_batch_tokens else {}
    options = settings.options(
        cores=cores.worker_cores(rank, ranks, worker.pipeline()),
        dtype=engine.dtype,
        ranks_on_host=ranks,
        may_sleep=worker.may_sleep(),
        **batch,
    )
    loader = Loader(settings, options, engine, worker.location())
    if not settings.uses_engines_gpu and ranks > 1:
        gpu = registry.open_backend("--moe-device", settings.device)
        log.info("worker %d uses %s, which all %d workers on this host share", rank, gpu.name, ranks)

    def require_layers() -> None:
        if not worker.may_hold_only_dense_layers():
            loader.require_layers(worker.model_name())

    def before_reading_checkpoint(model: torch.nn.Module) -> None:
        require_layers()
        loader.note_model(model)
        in_ram = (tensor for tensor in model.parameters() if tensor.is_cpu and not isinstance(tensor, StandIn))
        loader.prepare(dense_bytes=sum(tensor.nbytes for tensor in in_ram))

    try:
        with worker.replacing_moe_methods(loader, before_reading_checkpoint):
            yield
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError(
            f"moe-plugin: the weights of {worker.model_name()} that are not routed experts do not fit the GPU. Run "
            "`moe-plugin plan` on the model, which lists what would fit: dense weights in fp8, or more GPUs."
        ) from error
    require_layers()  # again, for loaders that build the model their own way
    loader.report()
    if not engine.is_on_gpu:
        runtime.share_torchs_threads(options.cores)
    if engine.uses_graphs and _on_any_rank(wants_no_graphs.is_set(), worker.loading_group()):
        worker.turn_off_graphs()
    if engine.is_batch_invariant:
        batch_invariance.stop_streaming(layer.experts for layer in loader.layers)
    is_draft = all(layer.shard.is_draft for layer in loader.layers)
    name = f"{rank}-draft" if is_draft else str(rank)
    monitor.attach([layer.experts for layer in loader.layers], name, str(settings.placement))


def _settings_of(worker: Worker) -> Settings:
    """Return the user's settings, with the defaults that the engine's own options rule out replaced."""
    settings = Settings.parse(worker.settings)
    if worker.is_batch_invariant():
        settings = batch_invariance.adjusted(settings)
    flag = worker.flag_against_memory_operations()
    if not flag or settings.placement == "gpu" or settings.hand_off == "host-functions":
        return settings
    if settings.hand_off == "memory":
        raise PluginError(
            f"moe-plugin: with {flag} and this model, the engine cannot capture the memory operations of "
            "--moe-hand-off memory. Drop one of them."
        )
    log.info("the GPU calls the CPU through host functions, since with %s no graph may have memory operations", flag)
    return settings.model_copy(update={"hand_off": "host-functions"})


def _on_any_rank(is_true: bool, group: torch.distributed.ProcessGroup) -> bool:
    """Return whether it holds on any rank. Ranks must agree on graphs, since they capture them together."""
    votes = torch.tensor([int(is_true)], device="cpu")
    torch.distributed.all_reduce(votes, group=group)
    return bool(votes)
