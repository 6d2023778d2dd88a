"""An SGLang worker: what it will need of its GPU, and the replacing of its MoE methods while a model is built."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from moe_plugin.checkpoint.location import Location
from moe_plugin.engines import sglang as rules
from moe_plugin.engines import workload
from moe_plugin.host.cores import Pipeline
from moe_plugin.model.architecture import Architecture
from moe_plugin.model.model import read_config
from moe_plugin.serving.dense import hidden_quantization
from moe_plugin.serving.dense.method import DenseMethod
from moe_plugin.serving.engine_device import DraftVram, EngineDevice
from moe_plugin.serving.frontend import refusals
from moe_plugin.serving.loading import tensor_stream
from moe_plugin.serving.loading.downloads import sparing_experts
from moe_plugin.serving.loading.loader import Loader
from moe_plugin.util.budget import Needs
from moe_plugin_sglang import dense, drafts, hooks, lora, strict_models
from moe_plugin_sglang.arguments import Arguments
from moe_plugin_sglang.dense import DenseInRam
from moe_plugin_sglang.layers import read_quantization
from moe_plugin_sglang.method import method_class
from moe_plugin_sglang.names import private

# These models count the experts' tensors as they load them, and refuse a checkpoint that has none.
_COUNT_THEIR_EXPERTS = {"LagunaForCausalLM", "Step5ForCausalLM", "Step5ForConditionalGeneration", "ZayaForCausalLM"}


@dataclasses.dataclass
class Worker:
    """SGLang's ModelRunner, as `serving.worker` sees a worker. A draft model has one of its own."""

    _runner: Any
    _draft_vram: DraftVram = dataclasses.field(default_factory=DraftVram)
    _dense: DenseInRam = dataclasses.field(default_factory=DenseInRam)
    _lora_needs: Needs = dataclasses.field(default_factory=dict)

    @property
    def settings(self) -> dict[str, Any]:
        return Arguments(self._runner.server_args).settings

    def model_name(self) -> str:
        return self._runner.model_config.model_path

    def location(self) -> Location:
        return Location.of(self.model_name(), self._runner.model_config.revision, self._runner.server_args.download_dir)

    def may_hold_only_dense_layers(self) -> bool:
        config = self._runner.model_config.hf_text_config
        is_moe = any(getattr(config, name, 0) for name in ("num_experts", "num_local_experts", "n_routed_experts"))
        return self._runner.is_draft_worker or (is_moe and private("get_parallel")().pp_size > 1)

    def place_on_host(self) -> tuple[int, int]:
        parallel = private("get_parallel")()
        server = self._runner.server_args
        size = max(parallel.tp_size * parallel.pp_size // server.nnodes, 1)  # of a replica, on this host
        rank = parallel.pp_rank * parallel.tp_size + parallel.tp_rank
        replica = (parallel.dp_rank or 0) % server.dp_size
        return replica * size + rank % size, server.dp_size * size

    def pipeline(self) -> Pipeline:
        parallel = private("get_parallel")()
        return Pipeline(
            max(parallel.tp_size * parallel.pp_size // self._runner.server_args.nnodes, 1), parallel.tp_size
        )

    def spans_hosts(self) -> bool:
        return self._runner.server_args.nnodes > 1

    def may_sleep(self) -> bool:
        return self._runner.server_args.enable_memory_saver

    def is_batch_invariant(self) -> bool:
        return Arguments(self._runner.server_args).batch_invariance_flag() is not None

    def flag_against_memory_operations(self) -> str | None:
        """Return the flag, if one was given, that rules out stream memory operations in a graph.

        With a layered cache under KDA attention, SGLang asks CUDA's runtime for the type of each node of a graph.
        The runtime has no type for a stream's memory operations, and fails.
        """
        server = self._runner.server_args
        graphs = private("get_exec")().graph.cuda_graph_config
        if not graphs or graphs.prefill.backend != "breakable":
            return None
        if not private("hybrid_kda_config")(self._runner.model_config):
            return None
        if server.enable_hierarchical_cache:
            return "--enable-hierarchical-cache"
        return "--enable-unified-cache-external-linker" if server.enable_unified_cache_external_linker else None

    def loading_group(self) -> Any:
        """Return the ranks that load this model together. Only some stages of a pipeline have a draft."""
        parallel = private("get_parallel")()
        return (parallel.tp_group if self._runner.is_draft_worker else parallel.world_group).cpu_group

    def turn_off_graphs(self) -> None:
        graphs = private("get_exec")().graph.cuda_graph_config
        for phase in ("decode", "prefill"):
            graphs = private("with_phase")(graphs, phase, backend="disabled")
        private("get_context")().override("moe-plugin", cuda_graph_config=graphs, disable_cuda_graph=True)

    def engine_device(self) -> EngineDevice:
        graphs = private("get_exec")().graph.cuda_graph_config
        uses_graphs = bool(graphs) and {graphs.decode.backend, graphs.prefill.backend} != {"disabled"}
        is_on_cpu = self._runner.device == "cpu"
        return EngineDevice(
            is_cuda=self._runner.device == "cuda" and private("utils").is_cuda(),
            is_rocm=self._runner.device == "cuda" and private("utils").is_hip(),
            dtype=self._runner.model_config.dtype,
            uses_graphs=uses_graphs,
            max_batch_tokens=private("max_prefill_buffer_tokens")(),
            needs=lambda: {workload.UNLOADED: self._dense.quantized_bytes, **self._needs(uses_graphs)},
            flags_for_room="--context-length or --max-total-tokens, --chunked-prefill-size or --max-running-requests",
            draft_layers=self._draft_moe_layers,
            ram_needs=lambda: workload.ram_needs(lambda: self._needs(False, is_on_gpu=False), not is_on_cpu),
            takes_free_ram=is_on_cpu and not self._runner.server_args.max_total_tokens,
            draft_vram=self._draft_vram,
        )

    def _draft_moe_layers(self) -> int:
        draft = self._draft(self._model())
        return len(draft.moe_layers) if draft else 0

    def _model(self) -> Architecture:
        return Architecture.parse(self._runner.model_config.hf_config.to_dict())

    def _needs(self, uses_graphs: bool, is_on_gpu: bool = True) -> Needs:
        """Return what SGLang will yet allocate on its device, beside the weights."""
        config = self._runner.model_config
        schedule = private("get_schedule")()
        parallel = private("get_parallel")()
        model = self._model()
        work = workload.Workload(
            model,
            context=schedule.max_total_tokens or config.context_len,
            batch_tokens=private("max_prefill_buffer_tokens")() or config.context_len,
            requests=schedule.max_running_requests or 1,
            ranks=parallel.attn_tp_size,
            partition=rules.SGLANG.partition(model, parallel.pp_size),
            stage=parallel.pp_rank if parallel.pp_size > 1 else 0,
            item_bytes=config.dtype.itemsize,
            cache_item_bytes=1 if private("get_model")().kv_cache_dtype.startswith("fp8") else config.dtype.itemsize,
            state_item_bytes=2 if self._runner.server_args.mamba_ssm_dtype in ("bfloat16", "float16") else 4,
            uses_graphs=uses_graphs,
            is_on_gpu=is_on_gpu,
            draft=self._draft(model),
            draft_tokens=(private("get_spec")().speculative_num_draft_tokens or 1) - 1,
            takes_images=config.is_multimodal,
        )
        window_ratio = 1 if schedule.disable_hybrid_swa_memory else schedule.swa_full_tokens_ratio
        size = rules.cache_bytes(work, window_ratio, schedule.mamba_full_memory_ratio, schedule.max_mamba_cache_size)
        withheld = 2**30 * self._runner.pre_model_load_memory * (1 - schedule.mem_fraction_static)
        shares_early = not work.draft or drafts.can_share_early()
        return {**rules.needs(work, size, int(withheld), shares_early), **self._lora_needs}

    def _draft(self, target: Architecture) -> Architecture | None:
        """Return the draft model for speculative decoding, if there is one."""
        speculative = private("get_spec")()
        if speculative.speculative_algorithm in (None, "NGRAM"):
            return None
        path = speculative.speculative_draft_model_path
        if path in (None, self.model_name()):
            return target.mtp_model()
        return Architecture.parse(read_config(path))

    def _loads_without_experts(self, name: str) -> bool:
        """Return whether the checkpoint of that name can be loaded with its experts' tensors left out."""
        architectures = self._runner.model_config.hf_config.architectures or ()
        return name == self._runner.server_args.model_path and _COUNT_THEIR_EXPERTS.isdisjoint(architectures)

    def _declaring(self, loader: Loader, config: Any, is_dummy: bool) -> contextlib.AbstractContextManager[None]:
        """Tell the loader what SGLang is about to build, and return the context in which to build it."""
        if not self._runner.is_draft_worker:
            return dense.declaring(loader, self._runner.server_args, config, is_dummy)
        if drafts.is_the_models_mtp(self._runner.server_args, private("get_spec")()):
            loader.dense.begin_mtp_draft(config, is_dummy)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def replacing_moe_methods(self, loader: Loader, declared: Callable[[Any], None]) -> Iterator[None]:
        """Give every MoE layer the plugin's method, and see each model before its checkpoint is read.

        These hooks can go once a plugin may choose a layer's method, and subclass the loader of any format.
        """
        fused_moe = private("FusedMoE")
        method = method_class()
        configs: list[Any] = []  # of the model that is being built, and of its loading
        unpadded: dict[int, int] = {}  # intermediate sizes, by what SGLang has padded them to

        @functools.cache
        def describe_model(is_quantized: bool) -> dict[str, Any]:
            """Return the fields that all the model's layers share. A model may give some of them no quantization."""
            model_config, load_config = configs
            return {
                "model_class": model_config.hf_config.architectures[0],
                "quantization": read_quantization(model_config, is_quantized, _location_of(model_config, load_config)),
                "model_layers": getattr(model_config.hf_text_config, "num_hidden_layers", None),
                "hashed_layers": getattr(model_config.hf_text_config, "num_hash_layers", None) or 0,
                "is_draft": self._runner.is_draft_worker,
                "is_dummy": load_config.load_format == "dummy",
            }

        def init(stock: Callable[..., None], layer: Any, *args: Any, quant_method: Any = None, **kwargs: Any) -> None:
            if quant_method is None and not layer.is_shared_fused_moe:
                quant_method = method(loader, describe_model)
                if kwargs.get("intermediate_size") in unpadded:
                    kwargs["intermediate_size"] = unpadded[kwargs["intermediate_size"]]
            stock(layer, *args, quant_method=quant_method, **kwargs)

        def build(stock: Callable[..., Any], model_config: Any, load_config: Any, *args: Any, **kwargs: Any) -> Any:
            """Build a model, check its MoE layers, and prepare the reading of its checkpoint."""
            configs[:] = model_config, load_config
            describe_model.cache_clear()
            unpadded.update(_undo_cpu_padding(model_config.hf_text_config))
            with self._declaring(loader, model_config.hf_config, load_config.load_format == "dummy"):
                model = stock(model_config, load_config, *args, **kwargs)
            shards = []
            for path, layer in model.named_modules():
                if isinstance(layer, fused_moe) and not layer.is_shared_fused_moe:
                    if not isinstance(layer.quant_method, method):
                        raise refusals.runs_its_own_way(path)
                    layer.quant_method.attach_to_block(layer, model.get_submodule(path.rpartition(".")[0]))
                    shards.append(layer.quant_method.served.shard)
            if lora.is_enabled() and not self._runner.is_draft_worker:
                lora.leave_out_the_experts(model, method)
                self._lora_needs = lora.needs(model, model_config.dtype.itemsize)
            strict_models.excuse_the_experts(model)
            is_hidden = hidden_quantization.is_hidden(model_config.hf_config)
            hidden = describe_model(True)["quantization"] if is_hidden else None
            loader.dense.take_over(model, self._runner.is_draft_worker, hidden)
            tensor_stream.correct_while_loading(model, _location_of(model_config, load_config), shards)
            declared(model)
            return model

        def stage(stock: Callable[..., Any], module: Any, target_device: torch.device) -> Any:
            """Skip SGLang's moving of a module to the device, if the module is ours.

            SGLang would move our stand-ins to the GPU, and quantized dense weights back to RAM.
            """
            is_ours = isinstance(module.quant_method, (method, DenseMethod)) or module in self._dense
            return contextlib.nullcontext() if is_ours else stock(module, target_device)

        def download(stock: Callable[..., str], *args: Any, **kwargs: Any) -> str:
            return sparing_experts(stock, loader, self._loads_without_experts)(*args, **kwargs)

        with (
            hooks.adding("loader.download_weights_from_hf", download),
            hooks.adding("FusedMoE.__init__", init),
            dense.naming_layers(),
            self._dense.keeping(self._runner.device),
            hooks.adding("loader._initialize_model", build),
            hooks.adding("loader.device_loading_context", stage),
        ):
            yield


def _location_of(model_config: Any, load_config: Any) -> Location:
    """Return where the model that is being built has its weights. A draft may have others than the server's model."""
    return Location.of(model_config.model_path, model_config.revision, load_config.download_dir)


def _undo_cpu_padding(config: Any) -> dict[int, int]:
    """Return the experts' original intermediate size, keyed by the padded one.

    On a CPU, SGLang rounds sizes up in the config for its own kernels.
    """
    name = "moe_intermediate_size" if hasattr(config, "moe_intermediate_size") else "intermediate_size"
    original = getattr(config, f"original_{name}", None)
    return {getattr(config, name): original} if original else {}
