"""The hooks through which vLLM reaches the plugin."""

from typing import Any

from moe_plugin.engines import workload
from moe_plugin.serving import frontend, refusals
from moe_plugin.serving.settings import Settings
from moe_plugin.serving.sleep import Sleeper
from moe_plugin.serving.telemetry import metrics
from moe_plugin.serving.telemetry.monitor import Monitor
from moe_plugin.serving.worker import taking_over
from moe_plugin.util.errors import PluginError
from moe_plugin_vllm import lora, sleep
from moe_plugin_vllm.arguments import Arguments, settings_of
from moe_plugin_vllm.names import private
from moe_plugin_vllm.worker import Worker


def install() -> None:
    _hook_arguments()
    _hook_model_loading()
    sleep.refuse_deep_sleep()


def _hook_arguments() -> None:
    """`LLM()` parses no flags, so only `create_engine_config` is sure to run."""
    private.check("EngineArgs", "add_cli_args from_cli_args create_engine_config")
    engine_args = private("EngineArgs")
    stock_add, stock_parse = engine_args.add_cli_args, engine_args.from_cli_args.__func__
    stock_create = engine_args.create_engine_config

    def add_cli_args(parser: Any) -> Any:
        Settings.add_flags(parser := stock_add(parser))
        return parser

    def from_cli_args(cls: type, args: Any) -> Any:
        frontend.keep_flags(args, Arguments(engine := stock_parse(cls, args)))
        if getattr(args, "headless", False) and args.host:  # vLLM serves nothing there, and leaves both unused
            engine._moe_plugin_metrics_address = args.host, args.port
        return engine

    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        frontend.configure(Arguments(self))
        if not settings_of(self):
            return stock_create(self, *args, **kwargs)
        metrics.collect_in_this_process()
        if address := getattr(self, "_moe_plugin_metrics_address", None):
            metrics.serve(*address)
        with Arguments(self).adapting_to_the_model():
            return stock_create(self, *args, **kwargs)

    engine_args.add_cli_args, engine_args.from_cli_args = staticmethod(add_cli_args), classmethod(from_cli_args)
    engine_args.create_engine_config = create_engine_config


def _hook_model_loading() -> None:
    """Wraps loading, warm-up and the steps, of whichever class the worker has."""
    private.check("WorkerWrapperBase")
    wrapper = private("WorkerWrapperBase")
    stock_init = wrapper.init_device

    def init_device(self: Any) -> None:
        stock_init(self)
        if settings_of(self.worker.vllm_config):
            private.check()
            worker = Worker(self.worker.vllm_config, self.worker.local_rank, self.worker)
            if private("current_platform").is_cuda():
                _unpack_latent_caches_in_parts()
            if self.worker.vllm_config.lora_config:
                lora.leave_out_the_experts()
                self.worker.add_lora = lora.answering_refusals(self.worker.add_lora)
            stock_load = self.worker.load_model
            monitor = Monitor()
            if worker.may_sleep():
                sleep.follow(self.worker, sleeper := Sleeper())
                sleeper.add(monitor)

            def load_model(*args: Any, **kwargs: Any) -> None:
                with taking_over(worker, monitor):
                    stock_load(*args, **kwargs)

            self.worker.load_model, self.worker.reload_weights = load_model, _refuse_reloading
            self.worker.execute_model = monitor.watching(self.worker.execute_model)
            self.worker.compile_or_warm_up_model = monitor.ending_warm_up(self.worker.compile_or_warm_up_model)

    wrapper.init_device = init_device


def _unpack_latent_caches_in_parts() -> None:
    """vLLM unpacks up to 65,536 cached tokens at once, for which Kimi-K2 would give up a third of a 24 GiB card."""
    builder, align = private("MLACommonMetadataBuilder"), private("align_mla_chunked_context_workspace_size")
    stock = builder.determine_chunked_prefill_workspace_size
    builder.determine_chunked_prefill_workspace_size = staticmethod(
        lambda config: min(stock(config), align(config, workload.UNPACKED_TOKENS))
    )


def _refuse_reloading(*args: Any, **kwargs: Any) -> None:
    """Packed experts have no parameters left to write to, so a reload could change only the rest of the model."""
    raise PluginError(refusals.RELOADING)
