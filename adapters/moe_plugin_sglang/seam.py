"""Where SGLang reaches the plugin: at its options, and when a worker loads a model.

These hooks can go once an SGLang plugin may add flags, and supply a model runner of its own.
"""

import logging
from collections.abc import Callable
from typing import Any

from moe_plugin.serving.engine_device import DraftVram
from moe_plugin.serving.frontend import arguments as frontend
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.serving.telemetry.monitor import Monitor
from moe_plugin.serving.worker import taking_over
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import log_through
from moe_plugin_sglang import drafts, hooks, sleep
from moe_plugin_sglang.arguments import Arguments
from moe_plugin_sglang.names import PLAIN_BACK_ENDS, private
from moe_plugin_sglang.worker import Worker

# The server warms up with an ordinary request, and then has the scheduler freeze its garbage. `Engine` does neither.
_MOST_WARM_UP_STEPS = 32

_draft_vram = DraftVram()


def install() -> None:
    private.check("ServerArgs", "add_cli_args from_cli_args resolve_once")
    private.check("HookRegistry")
    hooks.register()
    hooks.add("ServerArgs.add_cli_args", _add_cli_args)
    hooks.add("ServerArgs.from_cli_args", _from_cli_args)
    hooks.add("ServerArgs.resolve_once", _resolve_once)
    hooks.add("ModelRunner.load_model", _load_model)
    hooks.add("TokenizerControlMixin.release_memory_occupation", sleep.refuse_to_discard_weights)


def _add_cli_args(stock: Callable[[Any], None], parser: Any) -> None:
    """Add the plugin's flags, unless a hook is missing. Without the others, they might be accepted and ignored."""
    stock(parser)
    try:
        hooks.require_applied()
    except PluginError as error:
        logging.getLogger(__name__).warning("moe-plugin is unavailable, so its flags are unknown: %s", error)
    else:
        Settings.add_flags(parser)


def _from_cli_args(stock: Callable[[type, Any], Any], cls: type, args: Any) -> Any:
    """Make the ServerArgs, and keep the plugin's flags in them."""
    server = stock(cls, args)
    frontend.keep_flags(args, Arguments(server))
    return server


def _resolve_once(stock: Callable[[Any], None], server: Any) -> None:
    """Configure the plugin, and then let SGLang resolve its options."""
    if getattr(server, "_resolution_finished", False):
        return
    log_through("sglang")
    arguments = Arguments(server)
    frontend.configure(arguments)
    arguments.adapt_to_the_model()
    stock(server)
    if arguments.settings:  # some models' defaults win even over flags
        private("declare_resolution")(server, "moe-plugin", **PLAIN_BACK_ENDS)


def _load_model(stock: Callable[[Any], None], runner: Any) -> None:
    """Load a runner's model, with the plugin's experts if the plugin was asked for."""
    log_through("sglang")
    worker = Worker(runner, _draft_vram)
    if worker.settings or Settings.resolve({}):  # the variable counts too, in case the options' hooks are missing
        private.check()
        hooks.require_applied()
    if not worker.settings:
        stock(runner)
        return
    hooks.add("forward_batch_info.enable_num_token_non_padded", _count_padded_rows)
    drafts.share_early(runner.server_args)
    monitor = Monitor(_MOST_WARM_UP_STEPS)
    with taking_over(worker, monitor):
        stock(runner)
    if worker.may_sleep():
        sleep.sleeper().add(monitor)
    # A hook on the class would cost every step of every server, and a draft's runner has a monitor of its own.
    runner.forward = monitor.watching(runner.forward, _is_health_check)
    hooks.add("Scheduler.handle_freeze_gc", lambda freeze, *args: monitor.ending_warm_up(freeze)(*args))


def _is_health_check(forward_batch: Any, *args: Any, **kwargs: Any) -> bool:
    prefix = private("HEALTH_CHECK_RID_PREFIX")
    return bool(forward_batch.rids) and all(str(rid).startswith(prefix) for rid in forward_batch.rids)


def _count_padded_rows(stock: Callable[[], bool]) -> bool:
    """Have SGLang say how many rows of a batch are real.

    Without expert parallelism it does not, and routes the others as if they were. This can go once it always does.
    """
    return True
