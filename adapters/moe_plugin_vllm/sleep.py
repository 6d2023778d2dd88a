"""vLLM's sleep mode."""

import functools
from typing import Any

from moe_plugin.serving.sleep import CANNOT_WAKE, Sleeper
from moe_plugin.util.errors import PluginError
from moe_plugin_vllm.arguments import settings_of
from moe_plugin_vllm.names import private


def refuse_deep_sleep() -> None:
    """The engine core stops taking requests before it asks its workers, so they would refuse too late."""
    private.check("EngineCore")
    stock = private("EngineCore").sleep

    @functools.wraps(stock)
    def sleep(core: Any, level: int = 1, *args: Any, **kwargs: Any) -> Any:
        if level > 1 and settings_of(core.vllm_config):
            raise PluginError(CANNOT_WAKE.format(f"sleep at level {level}", "Use level 1, which keeps them in RAM."))
        return stock(core, level, *args, **kwargs)

    private("EngineCore").sleep = sleep


def follow(worker: Any, sleeper: Sleeper) -> None:
    """The experts sleep and wake with the weights."""
    stock_sleep, stock_wake = worker.sleep, worker.wake_up

    def sleep(*args: Any, **kwargs: Any) -> None:
        sleeper.sleep()
        stock_sleep(*args, **kwargs)

    def wake_up(tags: list[str] | None = None, *args: Any, **kwargs: Any) -> None:
        if not tags or "weights" in tags:
            sleeper.wake()
        stock_wake(tags, *args, **kwargs)

    worker.sleep, worker.wake_up = sleep, wake_up
