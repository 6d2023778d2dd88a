"""The plugin's subclass of whichever worker class vLLM or the user has chosen.

vLLM finds a worker's class by a dotted name, in each worker's process. The name of ours holds that of its base, with
colons for dots, and this module makes the class when it is asked for that name.
"""

import functools
import pkgutil
from typing import Any

from moe_plugin.engines import workload
from moe_plugin.serving.frontend import refusals
from moe_plugin.serving.sleep import Sleeper
from moe_plugin.serving.telemetry.monitor import Monitor
from moe_plugin.serving.worker import taking_over
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import log_through
from moe_plugin_vllm import lora
from moe_plugin_vllm.names import private
from moe_plugin_vllm.worker import Worker


def subclass_name(base_name: str) -> str:
    """Return what `worker_cls` must be for the plugin to work in a worker of that class."""
    if base_name.startswith(f"{__name__}."):
        return base_name
    return f"{__name__}.{base_name.replace('.', ':')}"


def __getattr__(name: str) -> type:
    """Return the class for a name that `subclass_name` gave."""
    if ":" not in name:
        raise AttributeError(name)
    return with_plugin(pkgutil.resolve_name(name.replace(":", ".")))


@functools.cache
def with_plugin(base: Any) -> type:
    """Return the plugin's subclass of a worker class."""

    class PluginWorker(base):
        """A worker whose routed experts are the plugin's."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            log_through("vllm")
            private.check()
            super().__init__(*args, **kwargs)
            self._moe_monitor = Monitor()
            self._moe_sleeper = Sleeper()
            self._moe_step = self._moe_monitor.watching(super().execute_model)

        def load_model(self, *args: Any, **kwargs: Any) -> None:
            if private("current_platform").is_cuda():
                _unpack_latent_caches_in_parts()
            if self.vllm_config.lora_config:
                lora.leave_out_the_experts()
            worker = Worker(self.vllm_config, self.local_rank, self)
            with taking_over(worker, self._moe_monitor):
                super().load_model(*args, **kwargs)
            if worker.may_sleep():
                self._moe_sleeper.add(self._moe_monitor)

        def compile_or_warm_up_model(self, *args: Any, **kwargs: Any) -> Any:
            Worker(self.vllm_config, self.local_rank, self).keep_room_for_later_chunks()
            return self._moe_monitor.ending_warm_up(super().compile_or_warm_up_model)(*args, **kwargs)

        def execute_model(self, *args: Any, **kwargs: Any) -> Any:
            return self._moe_step(*args, **kwargs)

        def add_lora(self, lora_request: Any) -> object:
            return lora.answering_refusals(super().add_lora, lora_request)

        def sleep(self, *args: Any, **kwargs: Any) -> None:
            self._moe_sleeper.sleep()
            super().sleep(*args, **kwargs)

        def wake_up(self, tags: list[str] | None = None, *args: Any, **kwargs: Any) -> None:
            if not tags or "weights" in tags:
                self._moe_sleeper.wake()
            super().wake_up(tags, *args, **kwargs)

        def reload_weights(self, *args: Any, **kwargs: Any) -> None:
            """Refuse to reload weights.

            Packed experts have no parameters left to write to, so a reload could change only the other weights.
            """
            raise PluginError(refusals.RELOADING)

    return PluginWorker


def _unpack_latent_caches_in_parts() -> None:
    """Have latent attention unpack fewer cached tokens at once than vLLM's 65,536.

    For those, Kimi-K2 would give up a third of a 24 GiB card. This patch can go once the number is an option.
    """
    builder = private("MLACommonMetadataBuilder")
    align = private("align_mla_chunked_context_workspace_size")
    stock = builder.determine_chunked_prefill_workspace_size
    builder.determine_chunked_prefill_workspace_size = staticmethod(
        lambda config: min(stock(config), align(config, workload.UNPACKED_TOKENS))
    )
