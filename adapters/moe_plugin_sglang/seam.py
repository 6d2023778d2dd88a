"""The hooks through which SGLang reaches the plugin."""

import sys
from typing import Any

from moe_plugin.engines.sglang import SGLANG
from moe_plugin.serving import frontend
from moe_plugin.serving.placement import Room
from moe_plugin.serving.settings import Settings
from moe_plugin.serving.telemetry.monitor import Monitor
from moe_plugin.serving.worker import taking_over
from moe_plugin_sglang import sleep
from moe_plugin_sglang.arguments import Arguments
from moe_plugin_sglang.names import PLAIN_BACK_ENDS, private
from moe_plugin_sglang.worker import Worker

# The server warms up with an ordinary request, and then has the scheduler freeze its garbage. `Engine` does neither.
_MOST_WARM_UP_STEPS = 32


def install() -> None:
    """The flags come last, so that they are never accepted by a plugin that could not attach."""
    private.check("ServerArgs", "add_cli_args from_cli_args resolve_once")
    private.check("ModelRunner")
    sleep.refuse_to_discard_weights()
    server_args, runner = private("ServerArgs"), private("ModelRunner")
    stock_add, stock_parse = server_args.add_cli_args, server_args.from_cli_args.__func__
    stock_resolve, stock_load = server_args.resolve_once, runner.load_model
    room_for_draft = Room()

    def add_cli_args(parser: Any) -> None:
        stock_add(parser)
        Settings.add_flags(parser)

    def from_cli_args(cls: type, args: Any) -> Any:
        frontend.keep_flags(args, Arguments(parsed := stock_parse(cls, args)))
        return parsed

    def resolve_once(self: Any) -> None:
        if getattr(self, "_resolution_finished", False):
            return
        frontend.configure(arguments := Arguments(self))
        arguments.adapt_to_the_model()
        stock_resolve(self)
        if arguments.settings:  # some models' defaults win even over flags
            private("declare_resolution")(self, "moe-plugin", **PLAIN_BACK_ENDS)

    def load_model(self: Any) -> None:
        if not (worker := Worker(self, room_for_draft)).settings:
            return stock_load(self)
        private.check()
        _count_padded_rows()
        with taking_over(worker, monitor := Monitor(_MOST_WARM_UP_STEPS)):
            stock_load(self)
        if worker.may_sleep():
            sleep.sleeper().add(monitor)
        self.forward = monitor.watching(self.forward, _is_health_check)
        scheduler = private("scheduler")
        scheduler.freeze_gc = monitor.ending_warm_up(scheduler.freeze_gc)

    runner.load_model, server_args.resolve_once = load_model, resolve_once
    server_args.add_cli_args, server_args.from_cli_args = staticmethod(add_cli_args), classmethod(from_cli_args)


def _is_health_check(forward_batch: Any, *args: Any, **kwargs: Any) -> bool:
    prefix = private("HEALTH_CHECK_RID_PREFIX")
    return bool(forward_batch.rids) and all(str(rid).startswith(prefix) for rid in forward_batch.rids)


def _count_padded_rows() -> None:
    """Without expert parallelism SGLang does not say how many rows are real, and routes the others as if they were."""
    stock = private("forward_batch_info").enable_num_token_non_padded
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == SGLANG.distribution and vars(module).get("enable_num_token_non_padded") is stock:
            vars(module)["enable_num_token_non_padded"] = lambda: True
