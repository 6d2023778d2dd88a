"""Before any worker starts: reads the flags, and adjusts or refuses the engine's other options."""

from typing import Any

from moe_plugin.errors import PluginError
from moe_plugin.log import log
from moe_plugin.machine.tiers import candidate_tiers
from moe_plugin.serving.gguf_file import GgufFile
from moe_plugin.settings import Settings
from moe_plugin_vllm import seam

# Settings travel in vLLM's config, which reaches every worker and is part of the key of its compile cache.
CONFIG_KEY = "moe_plugin"


def install() -> None:
    seam.hook_arguments(Settings.add_flags, _keep_flags, _configure)


def _keep_flags(namespace: Any, arguments: seam.Arguments) -> None:
    if flags := Settings.given_flags(namespace):
        arguments.set_extra(CONFIG_KEY, {**arguments.extra(CONFIG_KEY), **flags})


def _configure(arguments: seam.Arguments) -> None:
    settings = Settings.resolve(arguments.extra(CONFIG_KEY))
    if settings is None:
        return
    seam.check()
    candidate_tiers(settings.isa)
    if conflicts := arguments.conflicts():
        raise PluginError(
            f"moe-plugin: --moe-placement cannot be combined with {', '.join(conflicts)}. Drop one of them."
        )
    if settings.gguf:
        GgufFile(settings.gguf)
    arguments.set_extra(CONFIG_KEY, settings.model_dump(mode="json"))
    if seam.engine_is_on_cpu():
        return
    arguments.turn_off_cuda_graphs()
    log.info("CUDA graphs are off: every MoE layer copies its tokens to the CPU and back")
    if arguments.turn_off_automatic_numa_binding():
        log.info("workers are not bound to NUMA nodes, so that experts can use every core (--numa-bind overrides this)")
