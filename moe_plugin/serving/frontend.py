"""Before any worker starts: reads the flags, and adjusts or refuses the engine's other options."""

import argparse
from typing import Any, Protocol

from moe_plugin.errors import PluginError
from moe_plugin.log import log
from moe_plugin.machine.tiers import candidate_tiers
from moe_plugin.serving.gguf_file import GgufFile
from moe_plugin.settings import Settings


class Arguments(Protocol):
    """An engine's options."""

    numa_flag: str  # with which the user chooses a binding

    @property
    def settings(self) -> dict[str, Any]:
        """Ours, which travel to the workers with the engine's."""

    def store(self, settings: dict[str, Any]) -> None: ...

    def check_engine(self) -> None: ...

    def conflicts(self) -> list[str]:
        """The flags that were given and would bypass the plugin or move its weights."""

    def leave_experts_to_the_plugin(self) -> None: ...

    def is_on_cpu(self) -> bool: ...

    def turn_off_cuda_graphs(self) -> None: ...

    def turn_off_automatic_numa_binding(self) -> bool:
        """False if the user has chosen."""


def keep_flags(namespace: argparse.Namespace, arguments: Arguments) -> None:
    if flags := Settings.given_flags(namespace):
        arguments.store({**arguments.settings, **flags})


def configure(arguments: Arguments) -> None:
    settings = Settings.resolve(arguments.settings)
    if settings is None:
        return
    arguments.check_engine()
    candidate_tiers(settings.isa)
    if conflicts := arguments.conflicts():
        raise PluginError(
            f"moe-plugin: --moe-placement cannot be combined with {', '.join(conflicts)}. Drop one of them."
        )
    if settings.gguf:
        GgufFile(settings.gguf)
    arguments.store(settings.model_dump(mode="json"))
    arguments.leave_experts_to_the_plugin()
    if arguments.is_on_cpu():
        return
    arguments.turn_off_cuda_graphs()
    log.info("CUDA graphs are off: every MoE layer copies its tokens to the CPU and back")
    if arguments.turn_off_automatic_numa_binding():
        log.info(
            "workers are not bound to NUMA nodes, so that experts can use every core (%s overrides this)",
            arguments.numa_flag,
        )
