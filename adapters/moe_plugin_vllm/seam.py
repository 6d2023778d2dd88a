"""Every private name of vLLM that the plugin touches. All of them are checked at start.

vLLM's model code is imported only once the plugin has been asked for.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch

from moe_plugin import routes
from moe_plugin.activation import Activation
from moe_plugin.engines import VLLM, PrivateNames
from moe_plugin.errors import PluginError
from moe_plugin.planning import engine_needs
from moe_plugin.planning.architecture import Architecture
from moe_plugin.planning.budget import Needs
from moe_plugin.serving import frontend, metrics, refusals, sizing
from moe_plugin.serving.monitor import Monitor
from moe_plugin.serving.placement import EngineDevice
from moe_plugin.serving.spec import LayerSpec, describe_model
from moe_plugin.serving.takeover import Takeover
from moe_plugin.serving.worker import taking_over
from moe_plugin.settings import Settings

_MOE, _QUANTIZATION = "vllm.model_executor.layers.fused_moe", "vllm.model_executor.layers.quantization"
_LATENT_ATTENTION = "vllm.model_executor.layers.attention.mla_attention"

# Engine arguments that would bypass the plugin or move its weights, with the one value of each that does not.
_CONFLICTS = {
    "cpu_offload_gb": 0,
    "enable_dbo": False,
    "enable_elastic_ep": False,
    "enable_eplb": False,
    "enable_lora": False,
    "moe_backend": "auto",
    "monokernel": False,
    "offload_group_size": 0,
    "weight_transfer_config": None,
}
_PROMPT_CAPTURE_SIZES = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "max_prefill_cudagraph_capture_tokens",
    "prefill_cudagraph_capture_token_sizes",
)

_NAMES = {
    "EngineArgs": (
        "vllm.engine.arg_utils",
        "add_cli_args from_cli_args create_engine_config additional_config compilation_config kernel_config numa_bind "
        "numa_bind_nodes numa_bind_cpus max_num_batched_tokens max_num_seqs kv_cache_dtype get_batch_defaults "
        f"_set_default_max_num_seqs_and_batched_tokens_args {' '.join(_CONFLICTS)}",
    ),
    "WorkerWrapperBase": ("vllm.v1.worker.worker_base", "init_device"),
    "WorkerBase": (
        "vllm.v1.worker.worker_base",
        "load_model compile_or_warm_up_model execute_model vllm_config local_rank",
    ),
    "Worker": ("vllm.v1.worker.gpu_worker", "init_snapshot requested_memory reload_weights"),
    "MemorySnapshot": ("vllm.utils.mem_utils", "free_memory"),
    "current_platform": ("vllm.platforms", "is_cpu is_cuda get_device_capability get_device_total_memory"),
    "CUDAGraphMode": ("vllm.config", "NONE"),
    "CompilationConfig": ("vllm.config", f"cudagraph_mode {' '.join(_PROMPT_CAPTURE_SIZES)}"),
    "SchedulerConfig": ("vllm.config", "max_num_batched_tokens max_num_seqs disable_hybrid_kv_cache_manager"),
    "CacheConfig": ("vllm.config", "cache_dtype kv_cache_memory_bytes"),
    "SpeculativeConfig": ("vllm.config", "method draft_model_config"),
    "LoadConfig": ("vllm.config", "load_format"),
    "ModelConfig": ("vllm.config", "model is_moe hf_config hf_text_config dtype max_model_len original_max_model_len"),
    "ParallelConfig": (
        "vllm.config",
        "local_world_size tensor_parallel_size pipeline_parallel_size data_parallel_size_local "
        "data_parallel_rank_local",
    ),
    "MLACommonMetadataBuilder": (_LATENT_ATTENTION, "determine_chunked_prefill_workspace_size"),
    "align_mla_chunked_context_workspace_size": (_LATENT_ATTENTION, ""),
    "BaseModelLoader": ("vllm.model_executor.model_loader.base_loader", "create_model"),
    "RoutedExperts": (
        _MOE,
        "_get_quant_method layer_name moe_config expert_map expert_map_manager "
        "apply_router_weight_on_input quant_method",
    ),
    "ExpertMapManager": (f"{_MOE}.expert_map_manager", "expert_map"),
    "FusedMoEMethodBase": (
        _MOE,
        "create_weights apply process_weights_after_loading get_fused_moe_quant_config maybe_roundup_sizes "
        "requires_device_loading is_monolithic uses_weight_scale_2_pattern",
    ),
    "FusedMoEConfig": (
        _MOE,
        "activation hidden_dim intermediate_size_per_partition num_experts has_bias tp_rank tp_size swiglu_limit "
        "swiglu_alpha swiglu_beta activation_situ_beta activation_situ_linear_beta moe_parallel_config "
        "intermediate_size_per_partition_unpadded",
    ),
    "FusedMoEParallelConfig": (_MOE, "use_all2all_kernels all2all_backend"),
    "get_moe_padding_mask": (f"{_MOE}.router.base_router", ""),
    "skip_checkpoint_backend_selection": (f"{_QUANTIZATION}.online.requantization", ""),
    "auto_awq": (_QUANTIZATION, "check_moe_marlin_supports_layer"),
    "auto_gptq": (_QUANTIZATION, "check_moe_marlin_supports_layer"),
    "compressed_tensors_moe_wna16": (
        f"{_QUANTIZATION}.compressed_tensors.compressed_tensors_moe",
        "check_moe_marlin_supports_config select_wna16_moe_backend WNA16MoEBackend",
    ),
    "Fp8MoEMethod": (f"{_QUANTIZATION}.fp8", "moe_block_shape weight_block_size weight_scale_refine"),
}

# The methods that declare tensors just as the checkpoint stores them. Others reorder or requantize while loading.
_CHECKPOINT_METHODS = {
    "AutoAWQMoEMethod",
    "AutoGPTQMoEMethod",
    "CompressedTensorsW4A4Mxfp4MoEMethod",
    "CompressedTensorsW4A4Nvfp4MoEMethod",
    "CompressedTensorsW8A8Fp8MoEMethod",
    "CompressedTensorsW8A8Int8MoEMethod",
    "CompressedTensorsWNA16MoEMethod",
    "Fp8MoEMethod",
    "GptOssMxfp4MoEMethod",
    "MarlinMxfp4MoEMethod",
    "ModelOptFp8MoEMethod",
    "ModelOptNvFp4FusedMoE",
    "Mxfp4MoEMethod",
    "UnquantizedFusedMoEMethod",
}
_FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_e5m2")
_READ_BY_LOADERS = ("weight_dtype", "weight_scale_refine", "uses_weight_scale_2_pattern")


_vllm = PrivateNames(VLLM, _NAMES)
# Settings travel in vLLM's config, which reaches every worker and is part of the key of its compile cache.
_CONFIG_KEY = "moe_plugin"


def install() -> None:
    _hook_arguments()
    _hook_model_loading()


@dataclass
class Arguments:
    """vLLM's EngineArgs."""

    _engine: Any
    numa_flag: str = "--numa-bind"

    @property
    def settings(self) -> dict[str, Any]:
        return _settings(self._engine)

    def store(self, settings: dict[str, Any]) -> None:
        self._engine.additional_config = {**self._engine.additional_config, _CONFIG_KEY: settings}

    def check_engine(self) -> None:
        _vllm.check()

    def conflicts(self) -> list[str]:
        engine = self._engine
        given = [name for name, fine in _CONFLICTS.items() if getattr(engine, name) not in (fine, None)]
        extra = engine.additional_config if isinstance(engine.additional_config, dict) else {}
        kernels = engine.kernel_config if isinstance(engine.kernel_config, dict) else vars(engine.kernel_config)
        bypasses = [("decode_backend", extra), *((key, kernels) for key in ("decode_backend", "moe_backend", "monokernel"))]
        return [f"--{name.replace('_', '-')}" for name in given] + [
            f"{key}={config[key]}" for key, config in bypasses if config.get(key) not in (None, False, "auto")
        ]

    def leave_experts_to_the_plugin(self) -> None:
        """vLLM chooses kernels in each layer's method, so replacing that is enough."""

    def is_on_cpu(self) -> bool:
        return _vllm("current_platform").is_cpu()

    def cuda_architecture(self) -> int | None:
        platform = _vllm("current_platform")
        capability = platform.get_device_capability() if platform.is_cuda() else None
        return capability and 10 * capability.major + capability.minor

    def turn_off_cuda_graphs(self) -> None:
        self._engine.compilation_config.cudagraph_mode = _vllm("CUDAGraphMode").NONE

    def limit_captured_prompts(self, tokens: int) -> bool:
        holders = (self._engine, self._engine.compilation_config)
        if any(getattr(holder, name, None) is not None for holder in holders for name in _PROMPT_CAPTURE_SIZES):
            return False
        self._engine.compilation_config.max_prefill_cudagraph_capture_tokens = tokens
        return True

    def adapting_to_the_model(self) -> contextlib.AbstractContextManager[object]:
        """For while vLLM makes its config. The step that sets the batch sizes is the first to be shown the model."""
        step = "_set_default_max_num_seqs_and_batched_tokens_args"
        return patch.object(self._engine, step, functools.partial(self._set_batch_sizes, getattr(self._engine, step)))

    def _set_batch_sizes(self, stock: Callable[..., None], usage: Any, model: Any, parallel: Any) -> None:
        """The plan's stand in for vLLM's defaults, so that its rules for raising or lowering those still hold."""
        engine, names = self._engine, ("max_num_batched_tokens", "max_num_seqs")
        refusals.require_engine_support(VLLM.distribution, model.hf_config, self.cuda_architecture())
        if self.cuda_architecture() is None or not sizing.takes_planned_sizes(self.settings):
            return stock(usage, model, parallel)
        server = sizing.Server(
            VLLM.distribution,
            model.hf_config.to_dict(),
            _vllm("current_platform").get_device_total_memory(),
            model.max_model_len,
            parallel.tensor_parallel_size,
            engine.max_num_batched_tokens,
            engine.max_num_seqs,
            "fp8" if engine.kv_cache_dtype in _FP8_CACHES else None,
        )
        if not (planned := list(sizing.planned_flags(server, self.settings).values())):
            return stock(usage, model, parallel)
        unset = [name for name in names if getattr(engine, name) is None]
        chunk, requests = planned
        with patch.object(engine, "get_batch_defaults", return_value=({usage: max(chunk, requests)}, {usage: requests})):
            stock(usage, model, parallel)
        sizing.report({f"--{name.replace('_', '-')}": getattr(engine, name) for name in unset})

    def turn_off_automatic_numa_binding(self) -> bool:
        engine = self._engine
        if automatic := engine.numa_bind is None and not engine.numa_bind_nodes and not engine.numa_bind_cpus:
            engine.numa_bind = False
        return automatic


def _settings(holder: Any) -> dict[str, Any]:
    return holder.additional_config.get(_CONFIG_KEY, {}) if isinstance(holder.additional_config, dict) else {}


def _hook_arguments() -> None:
    """`LLM()` parses no flags, so only `create_engine_config` is sure to run."""
    _vllm.check("EngineArgs", "add_cli_args from_cli_args create_engine_config")
    engine_args = _vllm("EngineArgs")
    stock_add, stock_parse = engine_args.add_cli_args, engine_args.from_cli_args.__func__
    stock_create = engine_args.create_engine_config

    def add_cli_args(parser: Any) -> Any:
        Settings.add_flags(parser := stock_add(parser))
        return parser

    def from_cli_args(cls: type, args: Any) -> Any:
        frontend.keep_flags(args, Arguments(engine := stock_parse(cls, args)))
        return engine

    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        frontend.configure(Arguments(self))
        if not _settings(self):
            return stock_create(self, *args, **kwargs)
        metrics.collect_in_this_process()
        with Arguments(self).adapting_to_the_model():
            return stock_create(self, *args, **kwargs)

    engine_args.add_cli_args, engine_args.from_cli_args = staticmethod(add_cli_args), classmethod(from_cli_args)
    engine_args.create_engine_config = create_engine_config


@dataclass
class Worker:
    """vLLM's worker."""

    _config: Any
    _local_rank: int
    _worker: Any
    _unloaded_bytes: int = 0

    @property
    def settings(self) -> dict[str, Any]:
        return _settings(self._config)

    def model_name(self) -> str:
        return self._config.model_config.model

    def may_hold_only_dense_layers(self) -> bool:
        return self._config.parallel_config.pipeline_parallel_size > 1 and self._config.model_config.is_moe

    def place_on_host(self) -> tuple[int, int]:
        parallel = self._config.parallel_config
        size, replicas = parallel.local_world_size, max(parallel.data_parallel_size_local, 1)
        return (parallel.data_parallel_rank_local or 0) % replicas * size + self._local_rank % size, replicas * size

    def engine_device(self) -> EngineDevice:
        uses_graphs = self._config.compilation_config.cudagraph_mode != _vllm("CUDAGraphMode").NONE
        return EngineDevice(
            is_cuda=_vllm("current_platform").is_cuda(),
            flag_for_no_graphs="--enforce-eager" if uses_graphs else None,
            max_batch_tokens=self._config.scheduler_config.max_num_batched_tokens,
            needs=lambda: {engine_needs.UNLOADED: self._unloaded_bytes, **self._needs(uses_graphs)},
            needs_whole_cache=self._config.model_config.original_max_model_len != -1,  # which means whatever fits
            draft_layers=lambda: len(draft.moe_layers) if (draft := self._draft(self._model())) else 0,
            flags_for_room="--max-model-len or --kv-cache-memory-bytes, --max-num-batched-tokens or --max-num-seqs",
        )

    def _model(self) -> Architecture:
        return Architecture.parse(self._config.model_config.hf_config.to_dict())

    def _needs(self, uses_graphs: bool) -> Needs:
        config, cache, scheduler = self._config, self._config.cache_config, self._config.scheduler_config
        model, item_bytes = self._model(), config.model_config.dtype.itemsize
        work = engine_needs.Workload(
            model,
            context=config.model_config.max_model_len,
            batch_tokens=scheduler.max_num_batched_tokens,
            requests=scheduler.max_num_seqs,
            ranks=config.parallel_config.tensor_parallel_size,
            stages=config.parallel_config.pipeline_parallel_size,
            item_bytes=item_bytes,
            cache_item_bytes=1 if cache.cache_dtype in _FP8_CACHES else item_bytes,
            uses_graphs=uses_graphs,
            draft=self._draft(model),
        )
        if cache.kv_cache_memory_bytes:  # which overrides the utilization
            return engine_needs.vllm_needs(work, cache.kv_cache_memory_bytes)
        size = engine_needs.vllm_cache_bytes(work, frees_windows=not scheduler.disable_hybrid_kv_cache_manager)
        return engine_needs.vllm_needs(
            work, size, self._worker.init_snapshot.free_memory - self._worker.requested_memory
        )

    def _draft(self, target: Architecture) -> Architecture | None:
        speculative = self._config.speculative_config
        draft = speculative and speculative.draft_model_config
        if draft is None or draft is self._config.model_config:  # as with n-grams
            return None
        is_within = speculative.method == "mtp" or draft.model == self.model_name()
        return target.predicting_layers() if is_within else Architecture.parse(draft.hf_config.to_dict())

    @contextlib.contextmanager
    def replacing_moe_methods(self, takeover: Takeover, declared: Callable[[], None]) -> Iterator[None]:
        routed_experts, loader = _vllm("RoutedExperts"), _vllm("BaseModelLoader")
        stock_method, stock_create = routed_experts._get_quant_method, loader.create_model
        building, is_dummy = [self._config.model_config], self._config.load_config.load_format == "dummy"

        def get_quant_method(layer: Any, prefix: str, quant_config: Any, moe: Any) -> Any:
            with _vllm("skip_checkpoint_backend_selection")(), _as_if_marlin_ran_everything():
                stock = stock_method(layer, prefix, quant_config, moe)
            spec = _describe(layer, stock, building[-1], is_draft=len(building) > 2, is_dummy=is_dummy)
            if not takeover.reads_gguf(spec):
                if type(stock).__name__ not in _CHECKPOINT_METHODS:
                    raise refusals.unsupported_format(prefix, type(stock).__name__)
                refusals.require_whole_blocks(spec, _block_columns(stock, spec))
            # Loaders branch on the name of the method's class.
            return type(type(stock).__name__, (_method_class(),), {})(moe, stock, spec, takeover)

        def create_model(self: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
            building.append(model_config)
            model = stock_create(self, vllm_config, model_config, prefix)
            for path, layer in model.named_modules():
                if isinstance(layer, routed_experts):
                    if not isinstance(layer.quant_method, _method_class()):
                        raise refusals.runs_its_own_way(layer.layer_name)
                    layer.quant_method.served.find_router(model.get_submodule(".".join(path.split(".")[:-2])))
            # Weights that vLLM quantizes while loading have no memory yet. None will take more than a byte.
            self._unloaded_bytes = sum(parameter.numel() for parameter in model.parameters() if parameter.is_meta)
            declared()
            return model

        with (
            patch.object(routed_experts, "_get_quant_method", get_quant_method),
            patch.object(loader, "create_model", create_model),
        ):
            yield


def _hook_model_loading() -> None:
    """Wraps loading, warm-up and the steps, of whichever class the worker has."""
    _vllm.check("WorkerWrapperBase")
    wrapper = _vllm("WorkerWrapperBase")
    stock_init = wrapper.init_device

    def init_device(self: Any) -> None:
        stock_init(self)
        if _settings(self.worker.vllm_config):
            _vllm.check()
            worker = Worker(self.worker.vllm_config, self.worker.local_rank, self.worker)
            if _vllm("current_platform").is_cuda():
                _unpack_latent_caches_in_parts()
            stock_load = self.worker.load_model
            monitor = Monitor()

            def load_model(*args: Any, **kwargs: Any) -> None:
                with taking_over(worker, monitor):
                    stock_load(*args, **kwargs)

            self.worker.load_model, self.worker.reload_weights = load_model, _refuse_reloading
            self.worker.execute_model = monitor.watching(self.worker.execute_model)
            self.worker.compile_or_warm_up_model = monitor.ending_warm_up(self.worker.compile_or_warm_up_model)

    wrapper.init_device = init_device


def _unpack_latent_caches_in_parts() -> None:
    """vLLM unpacks up to 65,536 cached tokens at once, for which Kimi-K2 would give up a third of a 24 GiB card."""
    builder, align = _vllm("MLACommonMetadataBuilder"), _vllm("align_mla_chunked_context_workspace_size")
    stock = builder.determine_chunked_prefill_workspace_size
    builder.determine_chunked_prefill_workspace_size = staticmethod(
        lambda config: min(stock(config), align(config, engine_needs.UNPACKED_TOKENS))
    )


def _refuse_reloading(*args: Any, **kwargs: Any) -> None:
    """Packed experts have no parameters left to write to, so a reload could change only the rest of the model."""
    raise PluginError(refusals.RELOADING)


def _block_columns(stock: Any, spec: LayerSpec) -> int:
    if spec.fp8_block:
        return max(spec.fp8_block)
    groups = [getattr(holder, "group_size", None) for holder in (stock, getattr(stock, "quant_config", None))]
    return 32 if "Mxfp4" in type(stock).__name__ else max(group or 1 for group in [1, *groups])


@contextlib.contextmanager
def _as_if_marlin_ran_everything() -> Iterator[None]:
    """With any other back end, the integer methods refuse some checkpoints or rearrange them while loading."""
    compressed = _vllm("compressed_tensors_moe_wna16")
    with (
        patch.object(_vllm("auto_awq"), "check_moe_marlin_supports_layer", return_value=True),
        patch.object(_vllm("auto_gptq"), "check_moe_marlin_supports_layer", return_value=True),
        patch.object(compressed, "check_moe_marlin_supports_config", return_value=True),
        patch.object(compressed, "select_wna16_moe_backend", return_value=(compressed.WNA16MoEBackend.MARLIN, None)),
    ):
        yield


def _describe(layer: Any, stock: Any, model_config: Any, is_draft: bool, is_dummy: bool) -> LayerSpec:
    moe, name = layer.moe_config, layer.layer_name
    if moe.moe_parallel_config.use_all2all_kernels:
        raise PluginError(
            f"moe-plugin: the all-to-all back end {moe.moe_parallel_config.all2all_backend} is not supported. "
            "Drop --data-parallel-size or --enable-expert-parallel."
        )
    if moe.intermediate_size_per_partition_unpadded < moe.intermediate_size_per_partition:
        raise PluginError(
            f"moe-plugin: over {moe.tp_size} ranks, vLLM pads each share of {name} to "
            f"{moe.intermediate_size_per_partition} rows. Use a smaller tensor parallel size, or expert parallelism."
        )
    if getattr(stock, "weight_scale_refine", None) and moe.tp_size == 1:
        # vLLM would split fp8 blocks for the sake of its own kernels. Ours take a ragged last block.
        stock.moe_block_shape, stock.weight_scale_refine = stock.weight_block_size, (1, 1)
    block = getattr(stock, "moe_block_shape", None) or getattr(stock, "weight_block_size", None)
    expert_map = layer.expert_map_manager.expert_map
    places = range(moe.num_experts) if expert_map is None else expert_map.tolist()
    return LayerSpec(
        name=name,
        width=moe.hidden_dim,
        intermediate=moe.intermediate_size_per_partition,
        expert_ids=tuple(expert for place, expert in sorted((p, e) for e, p in enumerate(places)) if place >= 0),
        total_experts=moe.num_experts,
        activation=_activation(name, moe),
        has_bias=moe.has_bias,
        interleaved=moe.activation.value == "swigluoai",
        weight_on_input=layer.apply_router_weight_on_input,
        tp_rank=moe.tp_rank,
        tp_size=moe.tp_size,
        is_draft=is_draft,
        is_dummy=is_dummy,
        fp8_block=(block[0], block[1]) if block else None,
        **describe_model(model_config.hf_config, model_config.hf_text_config),
    )


def _activation(layer_name: str, moe: Any) -> Activation:
    kind = moe.activation.value
    values = {"limit": moe.swiglu_limit, "alpha": moe.swiglu_alpha, "beta": moe.swiglu_beta}
    given = {key: value for key, value in values.items() if value is not None}
    # Each of vLLM's activations: ours, the values that ours implies, and the parameters that it takes.
    known: dict[str, tuple[str, dict[str, float], dict[str, Any]]] = {
        "silu": ("silu", {"alpha": 1, "beta": 0}, {}),
        "gelu": ("gelu", {}, {}),
        "gelu_tanh": ("gelu_tanh", {}, {}),
        "relu2_no_mul": ("relu2", {}, {}),
        "swigluoai": ("swiglu_oai", {"beta": 1}, {}),
        "situ": ("situ", {}, {"beta": moe.activation_situ_beta, "linear_beta": moe.activation_situ_linear_beta}),
    }
    if given.get("beta") == 1 and "limit" in given:
        known["swigluoai_uninterleave"] = ("swiglu_oai", {"beta": 1}, {"alpha": 1})
    with contextlib.suppress(KeyError, TypeError, ValueError):
        name, implied, parameters = known[kind]
        return Activation(
            name, **parameters | {key: value for key, value in given.items() if implied.get(key) != value}
        )
    raise refusals.unsupported_activation(layer_name, kind, given)


@functools.cache
def _method_class() -> Any:
    padding_mask = _vllm("get_moe_padding_mask")

    class PluginMethod(_vllm("FusedMoEMethodBase")):  # type: ignore[misc]
        """The checkpoint's own method declares the tensors. It never sees their contents."""

        requires_device_loading = False
        is_monolithic = False

        def __init__(self, moe: Any, stock: Any, spec: LayerSpec, takeover: Takeover) -> None:
            super().__init__(moe)
            self._stock, self._spec, self._takeover = stock, spec, takeover
            for name in _READ_BY_LOADERS:
                if hasattr(stock, name):
                    setattr(self, name, getattr(stock, name))

        def maybe_roundup_sizes(self, hidden_size: int, intermediate_size: int, *_: Any) -> tuple[int, int]:
            return hidden_size, intermediate_size

        def get_fused_moe_quant_config(self, layer: Any) -> None:
            return None

        def create_weights(self, layer: Any, **arguments: Any) -> None:
            layer._skip_layerwise_reload = True  # or vLLM copies the parameters, to restore them later
            others = dict(layer.named_parameters(recurse=False))  # such as the router's bias
            with torch.device("meta"), _vllm("skip_checkpoint_backend_selection")():
                self._stock.create_weights(layer=layer, **arguments)
            stock = {name: value for name, value in layer.named_parameters(recurse=False) if name not in others}
            declared = {
                name: torch.empty(value.shape, dtype=value.dtype, device="meta") for name, value in stock.items()
            }
            self.served = self._takeover.add(self._spec, declared)
            self._names = list(self.served.parameters)
            for name, original in stock.items():
                delattr(layer, name)
                if name in self._names:
                    parameter = torch.nn.Parameter(self.served.parameters[name], requires_grad=False)
                    vars(parameter).update(vars(original), weight_loader=original.weight_loader)
                    layer.register_parameter(name, parameter)

        def process_weights_after_loading(self, layer: Any) -> None:
            self._takeover.complete()
            self._experts = self.served.experts
            while self._names:
                delattr(layer, self._names.pop())

        def apply(
            self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **_: Any
        ) -> torch.Tensor:
            if layer.expert_map is not None:
                topk_ids = routes.localize(topk_ids, layer.expert_map)
            if (is_padding := padding_mask(x.shape[0])) is not None:  # not every router masks
                topk_ids = topk_ids.masked_fill(is_padding[:, None], -1)
            return self._experts(x, topk_ids, topk_weights)

    return PluginMethod
