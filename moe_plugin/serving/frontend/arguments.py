"""Before any worker starts: reads the flags, and adjusts or refuses the engine's other options."""

import argparse
from typing import Any, Protocol

from moe_plugin.backends import registry
from moe_plugin.backends.engine_gpu import EngineGpu
from moe_plugin.checkpoint.gguf.source import names_gguf, portable, settle
from moe_plugin.host import openmp
from moe_plugin.host.tiers import candidate_tiers
from moe_plugin.jit import cache
from moe_plugin.serving.engine_device import WITHOUT_CUDA_KERNELS
from moe_plugin.serving.frontend import batch_invariance, gguf_model
from moe_plugin.serving.frontend.gguf_model import GgufModel
from moe_plugin.serving.frontend.settings import EXPAND, Settings
from moe_plugin.util.errors import BuildError, PluginError
from moe_plugin.util.log import log

# A graph cannot stream experts. Beyond this size the CPU's share takes so long that a graph saves nothing.
MAX_CAPTURED_TOKENS = 128


class Arguments(Protocol):
    """An engine's options, as each adapter presents them."""

    numa_flag: str  # with which the user chooses a binding

    @property
    def settings(self) -> dict[str, Any]:
        """The plugin's settings, which travel to the workers with the engine's."""

    def store(self, settings: dict[str, Any]) -> None:
        """Replace the plugin's settings."""

    @property
    def model(self) -> str:
        """The model, as the user has named it."""

    def serve_gguf_model(self, model: GgufModel) -> None:
        """Load this in place of the GGUF file that the user has named, and keep that name for clients."""

    def check_engine(self) -> None:
        """Raise PluginError if the plugin cannot attach to the installed release."""

    def conflicts(self) -> list[str]:
        """Return the flags that were given and would bypass the plugin or move its weights."""

    def batch_invariance_flag(self) -> str | None:
        """Return the option with which the user has asked for numbers that do not depend on the batch, if any."""

    def leave_experts_to_the_plugin(self) -> None:
        """Turn off whatever would have the engine pad, fuse or run experts itself."""

    def is_on_cpu(self) -> bool: ...

    def compute_capability(self) -> int | None:
        """Return the GPU's compute capability, such as 89, or None if the engine is not on CUDA."""

    def turn_off_cuda_graphs(self) -> None: ...

    def limit_captured_prompts(self, tokens: int) -> bool:
        """Limit the prompts that CUDA graphs take. If the user has set a limit, change nothing and return False."""

    def turn_off_automatic_numa_binding(self) -> bool:
        """Leave workers unbound. If the user has chosen a binding, change nothing and return False."""


def keep_flags(namespace: argparse.Namespace, arguments: Arguments) -> None:
    """Copy the `--moe-*` flags that were given into the engine's options."""
    flags = Settings.given_flags(namespace)
    if flags:
        arguments.store({**arguments.settings, **flags})


def configure(arguments: Arguments) -> None:
    """Check the plugin's settings and adjust the engine's options to them, if the plugin was asked for."""
    settings = Settings.resolve(arguments.settings)
    if settings is None:
        return
    openmp.release_thread()  # or the workers would inherit its one CPU
    arguments.check_engine()
    candidate_tiers(settings.isa)  # which raises if this CPU cannot run it
    conflicts = arguments.conflicts()
    if conflicts:
        raise PluginError(
            f"moe-plugin: --moe-placement cannot be combined with {', '.join(conflicts)}. Drop one of them."
        )
    if settings.dense not in (None, EXPAND) and not arguments.is_on_cpu() and arguments.compute_capability() is None:
        raise PluginError("moe-plugin: --moe-dense has kernels only for an engine on a CPU or on CUDA. Drop it.")
    flag = arguments.batch_invariance_flag()
    if flag:
        batch_invariance.require_possible(settings, flag)
    if names_gguf(arguments.model):
        settings = _with_model_as_gguf(arguments, settings)
    if settings.gguf:
        settings = settings.model_copy(update={"gguf": settle(settings.gguf)})
    arguments.store(settings.model_dump(mode="json"))
    arguments.leave_experts_to_the_plugin()
    if arguments.is_on_cpu():
        return
    _configure_graphs(arguments, settings)
    if settings.placement != "gpu" and arguments.turn_off_automatic_numa_binding():
        log.info(
            "workers are not bound to NUMA nodes, so that experts can use every core (%s overrides this)",
            arguments.numa_flag,
        )


def _with_model_as_gguf(arguments: Arguments, settings: Settings) -> Settings:
    """Replace the model, which is a GGUF file, with its original, and return settings that name the file."""
    name = arguments.model
    if settings.gguf:
        raise PluginError(f"moe-plugin: the model {name} is a GGUF file already. Drop --moe-gguf.")
    arguments.serve_gguf_model(gguf_model.resolve(name))
    return settings.model_copy(update={"gguf": portable(name)})


def _configure_graphs(arguments: Arguments, settings: Settings) -> None:
    """Build the CUDA runtime and limit the graphs' prompts, or turn graphs off where they cannot work."""
    backend = registry.backend_class(settings.device)
    if not issubclass(backend, EngineGpu):
        arguments.turn_off_cuda_graphs()
        log.warning(
            "CUDA graphs are off, and every MoE layer waits for its copies to and from the host, because a graph "
            "cannot wait for a %s device.",
            backend.title,
        )
        return
    try:
        capability = arguments.compute_capability()
        if capability is None:
            raise PluginError(
                "the engine's GPU is no CUDA device. Beside it, use --moe-placement cpu or --moe-device vulkan."
            )
        cache.provide(backend.libraries_for([str(capability)], []))
    except PluginError as error:
        if settings.placement != "cpu" and not isinstance(error, BuildError):
            raise type(error)(f"moe-plugin: {error}") from error
        settings.require_none_forcing_the_gpu(error)
        arguments.turn_off_cuda_graphs()
        log.warning(WITHOUT_CUDA_KERNELS, error)
        return
    if settings.placement != "gpu" and arguments.limit_captured_prompts(MAX_CAPTURED_TOKENS):
        log.info(
            "CUDA graphs take prompts of up to %d tokens, so that longer ones can stream experts", MAX_CAPTURED_TOKENS
        )
