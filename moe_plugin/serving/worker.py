"""In each worker: takes over the MoE layers while a model loads."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, Protocol, TypeVar

from moe_plugin.cuda import workspace
from moe_plugin.machine import cores
from moe_plugin.serving.placement import EngineDevice
from moe_plugin.serving.takeover import Takeover
from moe_plugin.settings import Settings

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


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
def taking_over(worker: Worker) -> Iterator[None]:
    rank, ranks = worker.place_on_host()
    cores.share_host(rank, ranks)
    takeover = Takeover(Settings.parse(worker.settings), ranks, worker.engine_device())

    def require_layers() -> None:
        if not worker.may_hold_only_dense_layers():
            takeover.require_layers(worker.model_name())

    def before_reading_checkpoint() -> None:
        require_layers()
        takeover.prepare()

    with worker.replacing_moe_methods(takeover, before_reading_checkpoint):
        yield
    require_layers()  # again, for loaders that build the model their own way
    takeover.report()


def watching(step: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Wraps the engine's step, which is the only Python that is sure to run when graphs are replayed."""

    @functools.wraps(step)
    def watched(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        workspace.before_step()
        return step(*args, **kwargs)

    return watched
