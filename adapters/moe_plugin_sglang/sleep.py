"""SGLang's memory saver."""

import functools
from typing import Any

from moe_plugin.serving.sleep import CANNOT_WAKE, Sleeper
from moe_plugin.util.errors import PluginError
from moe_plugin_sglang.arguments import Arguments
from moe_plugin_sglang.names import private

_WEIGHTS = "weights"
_REMEDY = "Start with --enable-weights-cpu-backup, or release only the tags kv_cache and cuda_graph."


def refuse_to_discard_weights() -> None:
    """It is refused in the front end, since an error in a scheduler ends the server."""
    private.check("TokenizerControlMixin")
    stock = private("TokenizerControlMixin").release_memory_occupation

    @functools.wraps(stock)
    async def release(manager: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
        server = manager.server_args
        discards = server.enable_memory_saver and not server.enable_weights_cpu_backup
        if discards and Arguments(server).settings and (not obj.tags or _WEIGHTS in obj.tags):
            raise PluginError(CANNOT_WAKE.format("releasing memory with no backup", _REMEDY))
        return await stock(manager, obj, *args, **kwargs)

    private("TokenizerControlMixin").release_memory_occupation = release


@functools.cache
def sleeper() -> Sleeper:
    """The process's own, which sleeps and wakes with the weights."""
    own, saver = Sleeper(), private("_TorchMemorySaverAdapterReal")
    stock_pause, stock_resume = saver.pause, saver.resume

    def pause(adapter: Any, tag: str) -> Any:
        if tag == _WEIGHTS:
            own.sleep()
        return stock_pause(adapter, tag)

    def resume(adapter: Any, tag: str) -> Any:
        if tag == _WEIGHTS:
            own.wake()
        return stock_resume(adapter, tag)

    saver.pause, saver.resume = functools.wraps(stock_pause)(pause), functools.wraps(stock_resume)(resume)
    return own
