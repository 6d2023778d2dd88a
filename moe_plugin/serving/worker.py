"""In each worker: takes over the MoE layers while a model loads."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from moe_plugin.cuda import pinning, workspace
from moe_plugin.device.opening import open_device
from moe_plugin.errors import OutOfMemoryError
from moe_plugin.log import log
from moe_plugin.machine import cores
from moe_plugin.serving.monitor import Monitor
from moe_plugin.serving.placement import EngineDevice
from moe_plugin.serving.takeover import Takeover
from moe_plugin.settings import Settings


class Worker(Protocol):
    @property
    def settings(self) -> dict[str, Any]: ...

    def model_name(self) -> str: ...

    def may_hold_only_dense_layers(self) -> bool:
        """True of a pipeline stage, and of a draft model."""

    def place_on_host(self) -> tuple[int, int]:
        """This worker's index among those on its host, and their number."""

    def engine_device(self) -> EngineDevice: ...

    def replacing_moe_methods(
        self, takeover: Takeover, declared: Callable[[], None]
    ) -> contextlib.AbstractContextManager[None]:
        """Hands `takeover` every MoE layer that is built, and calls `declared` after each model."""


@contextlib.contextmanager
def taking_over(worker: Worker, monitor: Monitor) -> Iterator[None]:
    rank, ranks = worker.place_on_host()
    cores.share_host(rank, ranks)
    settings = Settings.parse(worker.settings)
    pinning.set_budget(settings.pin, ranks)
    workspace.hand_off_through(settings.hand_off)
    takeover = Takeover(settings, ranks, worker.engine_device())
    if settings.uses_vulkan and ranks > 1 and (gpu := open_device("--moe-device", settings.device)):
        log.info("worker %d uses %s, which all %d workers on this host share", rank, gpu.name, ranks)

    def require_layers() -> None:
        if not worker.may_hold_only_dense_layers():
            takeover.require_layers(worker.model_name())

    def before_reading_checkpoint() -> None:
        require_layers()
        takeover.prepare()

    try:
        with worker.replacing_moe_methods(takeover, before_reading_checkpoint):
            yield
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError(
            f"moe-plugin: the weights of {worker.model_name()} that are not routed experts do not fit the GPU. Run "
            "`moe-plugin plan` on the model, which lists what would fit: dense weights in fp8, or more GPUs."
        ) from error
    require_layers()  # again, for loaders that build the model their own way
    takeover.report()
    pinning.ledger().leave_head_room()
    is_draft = all(layer.spec.is_draft for layer in takeover.layers)
    monitor.attach([layer.experts._layer for layer in takeover.layers], f"{rank}{'-draft' * is_draft}")
