"""Every private name of SGLang that the plugin touches. Those in the table are checked at start.

`_resolution_finished` is not: only `resolve_once` shows it, and another plugin may have wrapped that method.
"""

import contextlib
import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch

from moe_plugin import routes
from moe_plugin.activation import Activation
from moe_plugin.engines import SGLANG, PrivateNames
from moe_plugin.errors import PluginError
from moe_plugin.planning import engine_needs
from moe_plugin.planning.architecture import Architecture
from moe_plugin.planning.budget import Needs
from moe_plugin.planning.model import read_config
from moe_plugin.serving import declarations, frontend, refusals, sizing
from moe_plugin.serving.declarations import ALL, Layout
from moe_plugin.serving.monitor import Monitor
from moe_plugin.serving.placement import EngineDevice, Room
from moe_plugin.serving.spec import LayerSpec, describe_model
from moe_plugin.serving.takeover import Takeover
from moe_plugin.serving.worker import taking_over
from moe_plugin.settings import Settings

_MOE, _QUANTIZATION = "sglang.srt.layers.moe", "sglang.srt.layers.quantization"
_EXECUTOR = "sglang.srt.model_executor"

# With any other back end, the layer pads its sizes and models take paths that only that back end has.
_PLAIN_BACK_ENDS = {
    "moe_runner_backend": "triton",
    "moe_a2a_backend": "none",
    "speculative_moe_runner_backend": "triton",
    "speculative_moe_a2a_backend": "none",
}
_FROM_CHECKPOINTS = ("dummy", "pt", "safetensors", "mistral", "fastsafetensors", "instanttensor", "runai_streamer")
# Options that would bypass the plugin or move its weights, with the values beside the default that do not.
_CONFLICTS: dict[str, tuple[object, ...]] = {
    **{name: (value, "auto") for name, value in _PLAIN_BACK_ENDS.items()},
    "load_format": _FROM_CHECKPOINTS,
    "speculative_draft_load_format": ("auto", *_FROM_CHECKPOINTS),
    **dict.fromkeys(
        (
            "checkpoint_engine_wait_weights_before_ready",
            "cpu_offload_gb",
            "dwdp_size",
            "elastic_ep_backend",
            "enable_amd_monokernel",
            "enable_eplb",
            "enable_lora",
            "enable_nvidia_megakernel",
            "enable_paged_experts",
            "enable_single_batch_overlap",
            "enable_two_batch_overlap",
            "enable_waterfill",
            "enforce_shared_experts_fusion",
            "ep_num_redundant_experts",
            "init_expert_location",
            "kt_cpuinfer",
            "kt_max_deferred_experts_per_token",
            "kt_method",
            "kt_num_gpu_experts",
            "kt_threadpool_count",
            "kt_weight_path",
            "lora_paths",
            "offload_group_size",
            "startup_weight_load_mode",
            "weight_cache_mode",
        ),
        (),
    ),
}
_GRAPHS_OFF = {"cuda_graph_backend_decode": "disabled", "cuda_graph_backend_prefill": "disabled"}

_NAMES = {
    "ServerArgs": (
        "sglang.srt.server_args",
        "add_cli_args from_cli_args resolve_once device numa_node nnodes dp_size cuda_graph_config "
        f"disable_shared_experts_fusion cuda_graph_max_bs_prefill cuda_graph_bs_prefill "
        "max_total_tokens max_running_requests mem_fraction_static swa_full_tokens_ratio disable_hybrid_swa_memory "
        "mamba_full_memory_ratio max_mamba_cache_size kv_cache_dtype speculative_algorithm "
        "speculative_draft_model_path speculative_num_draft_tokens chunked_prefill_size context_length tp_size "
        "json_model_override_args trust_remote_code revision "
        f"{' '.join([*_CONFLICTS, *_GRAPHS_OFF])}",
    ),
    "declare_resolution": ("sglang.srt.arg_groups.overrides", ""),
    "get_config": ("sglang.srt.hf_transformers.config", ""),
    "get_device_memory_capacity": ("sglang.srt.utils", ""),
    "envs": ("sglang.srt.environ", "SGLANG_AUTO_NUMA_BIND SGLANG_MAX_KV_CHUNK_CAPACITY"),
    "utils": ("sglang.srt", "is_cpu is_cuda get_device_capability"),
    **dict.fromkeys(
        ("get_exec", "get_model", "get_parallel", "get_schedule", "get_spec", "max_prefill_buffer_tokens"),
        ("sglang.srt.runtime_context", ""),
    ),
    "ModelRunner": (
        f"{_EXECUTOR}.model_runner",
        "load_model forward server_args device model_config is_draft_worker pre_model_load_memory",
    ),
    "ModelConfig": ("sglang.srt.configs.model_config", "model_path hf_config hf_text_config context_len dtype"),
    "scheduler": ("sglang.srt.managers", "freeze_gc"),
    "HEALTH_CHECK_RID_PREFIX": ("sglang.srt.constants", ""),
    "ForwardBatch": (f"{_EXECUTOR}.forward_batch_info", "rids"),
    "forward_batch_info": (_EXECUTOR, "enable_num_token_non_padded"),
    "forward_context": (_EXECUTOR, "has_forward_context get_forward_context"),
    "ForwardContext": (f"{_EXECUTOR}.forward_context", "moe_num_token_non_padded"),
    "loader": ("sglang.srt.model_loader", "_initialize_model device_loading_context"),
    "weight_updater": (f"{_EXECUTOR}.model_runner_components", "_unsupported_derived_weight_cache_error"),
    "FusedMoE": (
        f"{_MOE}.fused_moe_triton.layer",
        "layer_name layer_id quant_config quant_method moe_runner_config moe_tp_rank moe_tp_size moe_ep_rank "
        "num_experts num_local_experts num_fused_shared_experts is_shared_fused_moe "
        "use_padded_loading should_fuse_routed_scaling_factor_in_topk",
    ),
    "MoeRunnerConfig": (
        f"{_MOE}.moe_runner.base",
        "activation is_gated apply_router_weight_on_input no_combine routed_scaling_factor gemm1_alpha gemm1_beta "
        "gemm1_clamp_limit swiglu_limit gate_up_interleaved",
    ),
    "TopKOutputChecker": (f"{_MOE}.topk", "format_is_standard format_is_bypassed"),
    "BypassedTopKOutput": (f"{_MOE}.topk", "to_standard"),
    "PackedTopKOutput": (f"{_MOE}.topk", "packed_topk_ids"),
    "StandardCombineInput": (f"{_MOE}.token_dispatcher", "hidden_states"),
    "FusedMoEMethodBase": (
        f"{_QUANTIZATION}.base_config",
        "create_weights create_moe_runner process_weights_after_loading apply runner",
    ),
    "is_layer_skipped": (f"{_QUANTIZATION}.utils", ""),
    "Fp8Config": (
        f"{_QUANTIZATION}.fp8",
        "is_checkpoint_fp8_serialized use_mxfp8 is_fp4_experts weight_block_size ignored_layers packed_modules_mapping",
    ),
    "Fp8LinearMethod": (f"{_QUANTIZATION}.fp8", "create_weights is_checkpoint_fp8_serialized"),
    "Mxfp4Config": (f"{_QUANTIZATION}.mxfp4", "is_checkpoint_mxfp4_serialized"),
    "CompressedTensorsConfig": (
        f"{_QUANTIZATION}.compressed_tensors.compressed_tensors",
        "_get_moe_scheme_dict quant_format",
    ),
    "ModelOptFp4Config": (f"{_QUANTIZATION}.modelopt_quant", "is_layer_excluded is_checkpoint_nvfp4_serialized is_awq"),
    "ModelOptFp8Config": (f"{_QUANTIZATION}.modelopt_quant", "is_layer_excluded is_checkpoint_fp8_serialized"),
    "ModelOptMixedPrecisionConfig": (f"{_QUANTIZATION}.modelopt_quant", "is_layer_excluded _resolve_quant_algo"),
    "AWQMarlinConfig": (f"{_QUANTIZATION}.awq.awq", "weight_bits group_size modules_to_not_convert"),
    "is_layer_skipped_awq": (f"{_QUANTIZATION}.awq.awq", ""),
    "GPTQMarlinConfig": (f"{_QUANTIZATION}.gptq.gptq", "weight_bits group_size"),
}
_sglang = PrivateNames(SGLANG, _NAMES)

# On CUDA, models leave routed_scaling_factor to the experts' method. Elsewhere each MoE block has its own habit.
_LEAVES_SCALING_OFF_CUDA = {
    "DeepseekV2MoE": False,
    "Glm4MoeLiteSparseMoeBlock": False,
    "Glm4MoeSparseMoeBlock": False,
    "KimiK3MoE": True,
    "KimiMoE": True,
    "NemotronHMoE": True,
}
# Checkpoints hold these for other kernels, and models expect somewhere to put them.
_UNREAD = ("input_scale", "input_global_scale", "weight_shape", "weight_g_idx", "g_idx")
_SETTINGS = "_moe_plugin"  # an attribute of ServerArgs, which is pickled with it
# The server warms up with an ordinary request, and then has the scheduler freeze its garbage. `Engine` does neither.
_MOST_WARM_UP_STEPS = 32


def install() -> None:
    """The flags come last, so that they are never accepted by a plugin that could not attach."""
    _sglang.check("ServerArgs", "add_cli_args from_cli_args resolve_once")
    _sglang.check("ModelRunner")
    server_args, runner = _sglang("ServerArgs"), _sglang("ModelRunner")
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
            _sglang("declare_resolution")(self, "moe-plugin", **_PLAIN_BACK_ENDS)

    def load_model(self: Any) -> None:
        if not (worker := Worker(self, room_for_draft)).settings:
            return stock_load(self)
        _sglang.check()
        _count_padded_rows()
        with taking_over(worker, monitor := Monitor(_MOST_WARM_UP_STEPS)):
            stock_load(self)
        self.forward = monitor.watching(self.forward, _is_health_check)
        scheduler = _sglang("scheduler")
        scheduler.freeze_gc = monitor.ending_warm_up(scheduler.freeze_gc)

    runner.load_model, server_args.resolve_once = load_model, resolve_once
    server_args.add_cli_args, server_args.from_cli_args = staticmethod(add_cli_args), classmethod(from_cli_args)


@dataclasses.dataclass
class Arguments:
    """SGLang's ServerArgs, before they are resolved."""

    _server: Any
    numa_flag: str = "--numa-node"

    @property
    def settings(self) -> dict[str, Any]:
        return getattr(self._server, _SETTINGS, {})

    def store(self, settings: dict[str, Any]) -> None:
        setattr(self._server, _SETTINGS, settings)

    def check_engine(self) -> None:
        _sglang.check()

    def conflicts(self) -> list[str]:
        defaults = type(self._server)(model_path=self._server.model_path)
        return [
            f"--{name.replace('_', '-')}" + (f" {value}" if fine else "")
            for name, fine in _CONFLICTS.items()
            if (value := getattr(self._server, name)) is not False and value not in (getattr(defaults, name), *fine)
        ]

    def leave_experts_to_the_plugin(self) -> None:
        """Some checkpoints are refused with any runner but one, so that is set only after SGLang has chosen."""
        self._set(disable_shared_experts_fusion=True, **_PLAIN_BACK_ENDS | {"moe_runner_backend": "auto"})

    def adapt_to_the_model(self) -> None:
        """On CUDA, refuses what SGLang could not load, and takes the plan's sizes where the user has set none."""
        if not self.settings or self.is_on_cpu() or self.cuda_architecture() is None:
            return
        os.environ.setdefault("SGLANG_MAX_KV_CHUNK_CAPACITY", str(engine_needs.UNPACKED_TOKENS))
        server, overrides = self._server, json.loads(self._server.json_model_override_args)
        try:
            config = _sglang("get_config")(server.model_path, server.trust_remote_code, server.revision, overrides)
        except (OSError, ValueError):  # SGLang may yet find the model elsewhere, or will say why not
            return
        refusals.require_engine_support(SGLANG.distribution, config, self.cuda_architecture())
        if sizing.takes_planned_sizes(self.settings):
            self._take_planned_sizes(config.to_dict())

    def _take_planned_sizes(self, config: dict[str, Any]) -> None:
        server, chunk = self._server, self._server.chunked_prefill_size
        context = server.max_total_tokens or server.context_length
        asked = sizing.Server(
            SGLANG.distribution,
            config,
            int(_sglang("get_device_memory_capacity")("cuda")) << 20,
            context,
            server.tp_size,
            context if chunk and chunk < 0 else chunk,  # -1 turns chunks off
            server.max_running_requests,
            "fp8" if server.kv_cache_dtype.startswith("fp8") else None,
        )
        flags = sizing.planned_flags(asked, self.settings)
        if server.mamba_full_memory_ratio != type(server)(model_path=server.model_path).mamba_full_memory_ratio:
            flags.pop("--max-mamba-cache-size", None)
        names = {flag: flag.removeprefix("--").replace("-", "_") for flag in flags}
        taken = {flag: value for flag, value in flags.items() if getattr(server, names[flag]) is None}
        self._set(**{names[flag]: value for flag, value in taken.items()})
        sizing.report(taken)

    def is_on_cpu(self) -> bool:
        return self._server.device == "cpu" if self._server.device else _sglang("utils").is_cpu()

    def cuda_architecture(self) -> int | None:
        if not _sglang("utils").is_cuda():
            return None
        major, minor = _sglang("utils").get_device_capability()
        return 10 * major + minor

    def turn_off_cuda_graphs(self) -> None:
        self._set(cuda_graph_config=None, **_GRAPHS_OFF)

    def limit_captured_prompts(self, tokens: int) -> bool:
        server = self._server
        if server.cuda_graph_max_bs_prefill or server.cuda_graph_bs_prefill or server.cuda_graph_config:
            return False
        self._set(cuda_graph_max_bs_prefill=tokens)
        return True

    def turn_off_automatic_numa_binding(self) -> bool:
        if automatic := self._server.numa_node is None and "SGLANG_AUTO_NUMA_BIND" not in os.environ:
            os.environ["SGLANG_AUTO_NUMA_BIND"] = "0"
        return automatic

    def _set(self, **values: object) -> None:
        for name, value in values.items():
            setattr(self._server, name, value)


@dataclasses.dataclass
class Worker:
    """SGLang's ModelRunner. A draft model has one of its own."""

    _runner: Any
    _room_for_draft: Room = dataclasses.field(default_factory=Room)
    _unloaded_bytes: int = 0

    @property
    def settings(self) -> dict[str, Any]:
        return Arguments(self._runner.server_args).settings

    def model_name(self) -> str:
        return self._runner.model_config.model_path

    def may_hold_only_dense_layers(self) -> bool:
        config = self._runner.model_config.hf_text_config
        is_moe = any(getattr(config, name, 0) for name in ("num_experts", "num_local_experts", "n_routed_experts"))
        return self._runner.is_draft_worker or (is_moe and _sglang("get_parallel")().pp_size > 1)

    def place_on_host(self) -> tuple[int, int]:
        parallel, server = _sglang("get_parallel")(), self._runner.server_args
        size = max(parallel.tp_size * parallel.pp_size // server.nnodes, 1)
        rank, replica = parallel.pp_rank * parallel.tp_size + parallel.tp_rank, (parallel.dp_rank or 0) % server.dp_size
        return replica * size + rank % size, server.dp_size * size

    def engine_device(self) -> EngineDevice:
        graphs = _sglang("get_exec")().graph.cuda_graph_config
        uses_graphs = graphs and {graphs.decode.backend, graphs.prefill.backend} != {"disabled"}
        return EngineDevice(
            is_cuda=self._runner.device == "cuda" and _sglang("utils").is_cuda(),
            flag_for_no_graphs="--disable-cuda-graph" if uses_graphs else None,
            max_batch_tokens=_sglang("max_prefill_buffer_tokens")(),
            needs=lambda: {engine_needs.UNLOADED: self._unloaded_bytes, **self._needs(bool(uses_graphs))},
            flags_for_room="--context-length or --max-total-tokens, --chunked-prefill-size or --max-running-requests",
            draft_layers=lambda: len(draft.moe_layers) if (draft := self._draft(self._model())) else 0,
            room_for_draft=self._room_for_draft,
        )

    def _model(self) -> Architecture:
        return Architecture.parse(self._runner.model_config.hf_config.to_dict())

    def _needs(self, uses_graphs: bool) -> Needs:
        config, schedule, parallel = self._runner.model_config, _sglang("get_schedule")(), _sglang("get_parallel")()
        model = self._model()
        work = engine_needs.Workload(
            model,
            context=schedule.max_total_tokens or config.context_len,
            batch_tokens=_sglang("max_prefill_buffer_tokens")() or config.context_len,
            requests=schedule.max_running_requests or 1,
            ranks=parallel.attn_tp_size,
            stages=parallel.pp_size,
            item_bytes=config.dtype.itemsize,
            cache_item_bytes=1 if _sglang("get_model")().kv_cache_dtype.startswith("fp8") else config.dtype.itemsize,
            uses_graphs=uses_graphs,
            draft=self._draft(model),
            draft_tokens=_sglang("get_spec")().speculative_num_draft_tokens or 0,
        )
        window_ratio = 1 if schedule.disable_hybrid_swa_memory else schedule.swa_full_tokens_ratio
        size = engine_needs.sglang_cache_bytes(
            work, window_ratio, schedule.mamba_full_memory_ratio, schedule.max_mamba_cache_size
        )
        withheld = 2**30 * self._runner.pre_model_load_memory * (1 - schedule.mem_fraction_static)
        return engine_needs.sglang_needs(work, size, int(withheld))

    def _draft(self, target: Architecture) -> Architecture | None:
        speculative = _sglang("get_spec")()
        if speculative.speculative_algorithm in (None, "NGRAM"):
            return None
        path = speculative.speculative_draft_model_path
        return (
            target.predicting_layers() if path in (None, self.model_name()) else Architecture.parse(read_config(path))
        )

    @contextlib.contextmanager
    def replacing_moe_methods(self, takeover: Takeover, declared: Callable[[], None]) -> Iterator[None]:
        fused_moe, loader, method = _sglang("FusedMoE"), _sglang("loader"), _method_class()
        stock_init, stock_build = fused_moe.__init__, loader._initialize_model
        stock_stage = loader.device_loading_context
        context: dict[str, Any] = {"is_draft": self._runner.is_draft_worker}
        unpadded: dict[int, int] = {}
        linear, in_ram = _sglang("Fp8LinearMethod"), set[torch.nn.Module]()
        stock_linear = linear.create_weights

        def init(layer: Any, *args: Any, quant_method: Any = None, **kwargs: Any) -> None:
            if quant_method is None and not layer.is_shared_fused_moe:
                quant_method = method(takeover, context)
                if kwargs.get("intermediate_size") in unpadded:
                    kwargs["intermediate_size"] = unpadded[kwargs["intermediate_size"]]
            stock_init(layer, *args, quant_method=quant_method, **kwargs)

        def build(model_config: Any, load_config: Any, *args: Any, **kwargs: Any) -> Any:
            context.update(describe_model(model_config.hf_config, model_config.hf_text_config))
            context["is_dummy"] = load_config.load_format == "dummy"
            unpadded.update(_undo_cpu_padding(model_config.hf_text_config))
            model = stock_build(model_config, load_config, *args, **kwargs)
            for path, layer in model.named_modules():
                if isinstance(layer, fused_moe) and not layer.is_shared_fused_moe:
                    if not isinstance(layer.quant_method, method):
                        raise refusals.runs_its_own_way(path)
                    layer.quant_method.meet(layer, model.get_submodule(path.rpartition(".")[0]))
            declared()
            return model

        def create_linear(linear_method: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
            """SGLang would hold all that it quantizes on the GPU in 16 bits, until the last has been read.

            Latent attention copies from `kv_b_proj` before then, and the copy must be on the GPU.
            """
            waits = not linear_method.is_checkpoint_fp8_serialized and not layer.prefix.endswith("kv_b_proj")
            with torch.device("cpu") if waits else contextlib.nullcontext():
                stock_linear(linear_method, layer, *args, **kwargs)
            if waits:
                in_ram.add(layer)
                self._unloaded_bytes += layer.weight.numel()

        def stage(module: Any, device: torch.device) -> Any:
            """SGLang would move our stand-ins to the GPU, and quantized dense weights back to RAM."""
            if module in in_ram:
                module.weight = torch.nn.Parameter(module.weight.data.to(device), requires_grad=False)
            return contextlib.nullcontext() if isinstance(module.quant_method, method) else stock_stage(module, device)

        with (
            patch.object(fused_moe, "__init__", init),
            patch.object(linear, "create_weights", create_linear),
            patch.object(loader, "_initialize_model", build),
            patch.object(loader, "device_loading_context", stage),
        ):
            yield


def _is_health_check(forward_batch: Any, *args: Any, **kwargs: Any) -> bool:
    prefix = _sglang("HEALTH_CHECK_RID_PREFIX")
    return bool(forward_batch.rids) and all(str(rid).startswith(prefix) for rid in forward_batch.rids)


def _count_padded_rows() -> None:
    """Without expert parallelism SGLang does not say how many rows are real, and routes the others as if they were."""
    stock = _sglang("forward_batch_info").enable_num_token_non_padded
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang.") and vars(module).get("enable_num_token_non_padded") is stock:
            vars(module)["enable_num_token_non_padded"] = lambda: True


def _undo_cpu_padding(config: Any) -> dict[int, int]:
    """On a CPU, SGLang rounds sizes up in the config for its own kernels."""
    name = "moe_intermediate_size" if hasattr(config, "moe_intermediate_size") else "intermediate_size"
    original = getattr(config, f"original_{name}", None)
    return {getattr(config, name): original} if original else {}


def _layout(layer: Any, dtype: torch.dtype) -> Layout | None:
    """SGLang's own methods pad, transpose or lack formats to suit the GPU at hand, so only its configs are asked."""
    config, prefix, plain = layer.quant_config, layer.layer_name, declarations.plain(dtype)
    if config is None:
        return plain
    match type(config).__name__:
        case "Fp8Config" if config.is_checkpoint_fp8_serialized and not config.use_mxfp8:
            if _sglang("is_layer_skipped")(prefix, config.ignored_layers, config.packed_modules_mapping):
                return plain
            return declarations.fp4_under_fp8() if config.is_fp4_experts else declarations.fp8(config.weight_block_size)
        case "Mxfp4Config" if config.is_checkpoint_mxfp4_serialized:
            return declarations.mxfp4()
        case "CompressedTensorsConfig":
            if (scheme := config._get_moe_scheme_dict(layer, prefix)) is None:
                return plain
            format = scheme.get("format") or config.quant_format
            return declarations.compressed_tensors(scheme["weights"].model_dump(), format)
        case "ModelOptFp8Config" if config.is_checkpoint_fp8_serialized:
            return plain if config.is_layer_excluded(prefix) else declarations.fp8()
        case "ModelOptFp4Config" if config.is_checkpoint_nvfp4_serialized and not config.is_awq:
            return plain if config.is_layer_excluded(prefix) else declarations.nvfp4()
        case "ModelOptMixedPrecisionConfig":
            known = {None: plain, "FP8": declarations.fp8(), "NVFP4": declarations.nvfp4()}
            algorithm = None if config.is_layer_excluded(prefix) else config._resolve_quant_algo(prefix)
            return known.get(algorithm and algorithm.removeprefix("W4A16_"))
        case "AWQConfig" | "AWQCPUConfig" | "AWQMarlinConfig":
            skipped = config.modules_to_not_convert
            if _sglang("is_layer_skipped_awq")(prefix, modules_to_not_convert=skipped, quant_config=config):
                return plain
            return declarations.awq(config.weight_bits, config.group_size)
        case "GPTQConfig" | "CPUGPTQConfig" | "GPTQMarlinConfig":
            return declarations.gptq(config.weight_bits, config.group_size)
    return None


def _describe(layer: Any, has_bias: bool, context: dict[str, Any]) -> LayerSpec:
    config, first = layer.moe_runner_config, layer.moe_ep_rank * layer.num_local_experts
    is_numbered = any(part.isdigit() for part in layer.layer_name.split("."))
    name = layer.layer_name if is_numbered else f"layers.{layer.layer_id}.experts"
    if config.no_combine or layer.num_fused_shared_experts:
        raise refusals.runs_its_own_way(name)
    activation = _activation(name, config)
    return LayerSpec(
        name=name,
        width=config.hidden_size,
        intermediate=config.intermediate_size_per_partition,
        expert_ids=tuple(range(first, first + layer.num_local_experts)),
        total_experts=layer.num_experts,
        activation=activation,
        has_bias=has_bias,
        interleaved=activation.name == "swiglu_oai" and config.gate_up_interleaved,
        weight_on_input=config.apply_router_weight_on_input,
        tp_rank=layer.moe_tp_rank,
        tp_size=layer.moe_tp_size,
        **context,
    )


def _activation(layer_name: str, config: Any) -> Activation:
    """What the parameters mean depends on the activation's name, and on which of them are set."""
    names = ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit")
    given = {name: value for name in names if (value := getattr(config, name)) is not None}
    alpha, beta, clamp, limit = map(given.get, names)
    with contextlib.suppress(TypeError, ValueError):
        match config.activation, config.is_gated, alpha, beta, clamp, limit:
            case "silu" | "gelu" | "gelu_tanh", True, None, None, None, None:
                return Activation(config.activation)
            case "relu2", False, None, None, None, None:
                return Activation("relu2")
            case "silu", True, None, None, None, float() | int():
                return Activation("silu", limit=limit)
            case "silu", True, float() | int(), None | 1, float() | int(), None:
                return Activation("swiglu_oai", alpha=alpha, limit=clamp)
            case "situ", True, float() | int(), None, float() | int(), None:
                return Activation("situ", beta=alpha, linear_beta=clamp)
    raise refusals.unsupported_activation(
        layer_name, f"{'' if config.is_gated else 'ungated '}{config.activation}", given
    )


def _local_routes(layer: Any, topk: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's ids, out of range for other ranks' experts and in padded rows, and the weights."""
    checker = _sglang("TopKOutputChecker")
    first = layer.moe_ep_rank * layer.num_local_experts
    if checker.format_is_standard(topk):
        ids, weights = topk.topk_ids, topk.topk_weights  # the dispatcher maps only this form's ids
    elif checker.format_is_bypassed(topk):
        routed = topk.to_standard()
        ids, weights = routed.topk_ids - first, routed.topk_weights
    else:
        global_ids, weights = routes.split_packed(topk.packed_topk_ids)
        ids = global_ids - first
    context = _sglang("forward_context")
    count = context.get_forward_context().moe_num_token_non_padded if context.has_forward_context() else None
    return routes.mask_padding(ids, count and count()), weights


@functools.cache
def _method_class() -> Any:
    combine_input = _sglang("StandardCombineInput")

    class PluginMethod(_sglang("FusedMoEMethodBase")):  # type: ignore[misc]
        """With no runner and no scheme, SGLang's layer only slices what it loads, and routes in the standard form."""

        def __init__(self, takeover: Takeover, context: dict[str, Any]) -> None:
            self._takeover, self._context, self._factor = takeover, context, 1.0

        def create_weights(
            self, layer: Any, params_dtype: torch.dtype, weight_loader: Any, with_bias: bool, **_: Any
        ) -> None:
            spec = _describe(layer, with_bias, self._context)
            if (layout := _layout(layer, params_dtype)) is None:
                raise refusals.unsupported_format(spec.name, type(layer.quant_config).__name__)
            if self._takeover.reads_gguf(spec):
                weight_loader = _discard
            else:
                refusals.require_whole_blocks(spec, layout.unit)
            self.served = self._takeover.add(
                dataclasses.replace(spec, fp8_block=layout.fp8_block), layout.declare(spec)
            )
            layer.use_padded_loading = False  # which would fill a short tensor with zeros
            layer._derived_weight_cache_error = refusals.RELOADING
            self._names: list[str] = []
            for name, tensor in self.served.parameters.items():
                stored = layout.tensors.get(name.split("_", 1)[1], declarations.Stored(tensor.dtype))
                division = "tensor" if stored.rows == ALL else "channel" if stored.columns == ALL else "group"
                attributes = {
                    "weight_loader": weight_loader,
                    "quant_method": division,
                    "is_transposed": layout.rows_last,
                }
                self._register(layer, name.replace("_bias", "_weight_bias"), tensor, attributes)
                if name.endswith("_packed") and layout == declarations.mxfp4("weight_packed"):  # some models rename it
                    self._register(layer, name.removesuffix("_packed"), tensor, attributes)
            for name in (f"{stem}_{suffix}" for stem in ("w13", "w2") for suffix in _UNREAD if layer.quant_config):
                self._register(layer, name, torch.empty(0), {"weight_loader": _discard})

        def _register(self, layer: Any, name: str, tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
            parameter = torch.nn.Parameter(tensor, requires_grad=False)
            vars(parameter).update(attributes)
            layer.register_parameter(name, parameter)
            self._names.append(name)

        def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
            pass

        def meet(self, layer: Any, block: torch.nn.Module) -> None:
            """Called with the model's MoE block, once that is built."""
            self.served.find_router(block)
            factor = layer.moe_runner_config.routed_scaling_factor
            if factor in (None, 1) or layer.should_fuse_routed_scaling_factor_in_topk:
                return
            is_left_to_us = _sglang("utils").is_cuda() or _LEAVES_SCALING_OFF_CUDA.get(type(block).__name__)
            if is_left_to_us is None:
                raise PluginError(
                    f"moe-plugin: it is not known whether {type(block).__name__} applies routed_scaling_factor itself "
                    "on this device. Serve this model on a CUDA GPU, or without --moe-placement."
                )
            self._factor = factor if is_left_to_us else 1.0

        def process_weights_after_loading(self, layer: Any) -> None:
            self._takeover.complete()
            self._experts = self.served.experts
            while self._names:
                delattr(layer, self._names.pop())

        def apply(self, layer: Any, dispatch_output: Any) -> Any:
            output = self._experts(dispatch_output.hidden_states, *_local_routes(layer, dispatch_output.topk_output))
            return combine_input(hidden_states=output if self._factor == 1 else output.mul_(self._factor))

    return PluginMethod


def _discard(*args: Any, **kwargs: Any) -> None:
    pass
