"""The hooks through which vLLM reaches the plugin before its workers start. `worker_class` takes it from there."""

import functools
from typing import Any

from moe_plugin.serving.frontend import arguments as frontend
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.serving.sleep import CANNOT_WAKE
from moe_plugin.serving.telemetry import metrics
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import log_through
from moe_plugin_vllm import worker_class
from moe_plugin_vllm.arguments import Arguments, settings_of
from moe_plugin_vllm.names import private


def install() -> None:
    _hook_arguments()
    _refuse_deep_sleep()


def _hook_arguments() -> None:
    """Add the plugin's flags, and configure it along with the engine.

    `LLM()` parses no flags, so only `create_engine_config` is sure to run. These three patches can go once vLLM lets a
    general plugin add flags and edit the config, as it lets a platform.
    """
    private.check("EngineArgs", "add_cli_args from_cli_args create_engine_config")
    engine_args = private("EngineArgs")
    stock_add = engine_args.add_cli_args
    stock_parse = engine_args.from_cli_args.__func__
    stock_create = engine_args.create_engine_config

    def add_cli_args(parser: Any) -> Any:
        parser = stock_add(parser)
        Settings.add_flags(parser)
        return parser

    def from_cli_args(cls: type, args: Any) -> Any:
        engine = stock_parse(cls, args)
        frontend.keep_flags(args, Arguments(engine))
        if getattr(args, "headless", False) and args.host:  # vLLM serves nothing there, and leaves both unused
            engine._moe_plugin_metrics_address = args.host, args.port
        return engine

    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        log_through("vllm")
        frontend.configure(Arguments(self))
        if not settings_of(self):
            return stock_create(self, *args, **kwargs)
        metrics.collect_in_this_process()
        address = getattr(self, "_moe_plugin_metrics_address", None)
        if address:
            metrics.serve(*address)
        usage = args[0] if args else kwargs.get("usage_context")
        if usage is private("UsageContext").OPENAI_API_SERVER:
            Arguments(self).keep_a_lone_cpu_worker_in_the_engine()
        with Arguments(self).adapting_to_the_model():
            config = stock_create(self, *args, **kwargs)
        config.parallel_config.worker_cls = worker_class.subclass_name(config.parallel_config.worker_cls)
        return config

    engine_args.add_cli_args = staticmethod(add_cli_args)
    engine_args.from_cli_args = classmethod(from_cli_args)
    engine_args.create_engine_config = create_engine_config


def _refuse_deep_sleep() -> None:
    """Refuse the level of sleep that discards the weights.

    The engine core stops taking requests before it asks its workers, so they would refuse too late. This patch can go
    once a worker's refusal leaves the server running.
    """
    private.check("EngineCore")
    stock = private("EngineCore").sleep

    @functools.wraps(stock)
    def sleep(core: Any, level: int = 1, *args: Any, **kwargs: Any) -> Any:
        if level > 1 and settings_of(core.vllm_config):
            raise PluginError(CANNOT_WAKE.format(f"sleep at level {level}", "Use level 1, which keeps them in RAM."))
        return stock(core, level, *args, **kwargs)

    private("EngineCore").sleep = sleep
