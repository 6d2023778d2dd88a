"""SGLang's memory saver. These hooks can go once it tells a plugin when the weights sleep, and lets it object."""

import functools
from collections.abc import Callable
from typing import Any

from moe_plugin.serving.sleep import CANNOT_WAKE, Sleeper
from moe_plugin.util.errors import PluginError
from moe_plugin_sglang import hooks
from moe_plugin_sglang.arguments import Arguments

_WEIGHTS = "weights"
_REMEDY = "Start with --enable-weights-cpu-backup, or release only the tags kv_cache and cuda_graph."


async def refuse_to_discard_weights(
    stock: Callable[..., Any], manager: Any, obj: Any, *args: Any, **kwargs: Any
) -> Any:
    """Refuse to release weights that have no backup.

    It is refused in the front end, since an error in a scheduler ends the server.
    """
    server = manager.server_args
    discards = server.enable_memory_saver and not server.enable_weights_cpu_backup
    if discards and Arguments(server).settings and (not obj.tags or _WEIGHTS in obj.tags):
        raise PluginError(CANNOT_WAKE.format("releasing memory with no backup", _REMEDY))
    return await stock(manager, obj, *args, **kwargs)


@functools.cache
def sleeper() -> Sleeper:
    """Return the process's sleeper, which sleeps and wakes with the weights."""
    process_sleeper = Sleeper()

    def pause(stock: Callable[[Any, str], Any], adapter: Any, tag: str) -> Any:
        if tag == _WEIGHTS:
            process_sleeper.sleep()
        return stock(adapter, tag)

    def resume(stock: Callable[[Any, str], Any], adapter: Any, tag: str) -> Any:
        if tag == _WEIGHTS:
            process_sleeper.wake()
        return stock(adapter, tag)

    hooks.add("_TorchMemorySaverAdapterReal.pause", pause)
    hooks.add("_TorchMemorySaverAdapterReal.resume", resume)
    return process_sleeper
