"""In each worker: takes over the MoE layers while the model loads."""

import contextlib
from collections.abc import Iterator

from moe_plugin.machine import cores
from moe_plugin.serving.takeover import Takeover
from moe_plugin.settings import Settings
from moe_plugin_vllm import seam
from moe_plugin_vllm.frontend import CONFIG_KEY


def install() -> None:
    seam.hook_model_loading(CONFIG_KEY, _taking_over)


@contextlib.contextmanager
def _taking_over(worker: seam.Worker) -> Iterator[None]:
    rank, ranks = worker.place_on_host()
    cores.share_host(rank, ranks)
    takeover = Takeover(Settings.parse(worker.extra(CONFIG_KEY)), ranks)

    def require_layers() -> None:
        if not worker.may_hold_only_dense_layers():
            takeover.require_layers(worker.model_name())

    def before_reading_checkpoint() -> None:
        require_layers()
        takeover.prepare()

    with seam.replacing_moe_methods(worker, takeover, before_reading_checkpoint):
        yield
    require_layers()  # again, for loaders that build the model their own way
    takeover.report()
