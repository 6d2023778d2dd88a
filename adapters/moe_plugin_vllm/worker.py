"""A vLLM worker: what it will need of its GPU, and the replacing of its MoE methods while a model is built."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from moe_plugin.checkpoint.architecture import Architecture
from moe_plugin.checkpoint.location import Location
from moe_plugin.checkpoint.quantization import Quantization
from moe_plugin.engines import vllm as rules
from moe_plugin.engines import workload
from moe_plugin.serving import dense_weights, refusals
from moe_plugin.serving.downloads import instead_of_snapshot, sparing_experts
from moe_plugin.serving.loader import Loader
from moe_plugin.serving.placement import EngineDevice
from moe_plugin.util.budget import Needs
from moe_plugin_vllm import lora
from moe_plugin_vllm.arguments import FP8_CACHES, settings_of
from moe_plugin_vllm.layers import (
    CHECKPOINT_METHODS,
    REPLACED_METHODS,
    as_if_marlin_ran_everything,
    describe_layer,
    is_left_to_the_dialects,
    read_quantization,
)
from moe_plugin_vllm.method import method_class
from moe_plugin_vllm.names import private


@dataclass
class Worker:
    """vLLM's worker."""

    _config: Any
    _local_rank: int
    _worker: Any
    _unloaded_bytes: int = 0
    _lora_needs: Needs = field(default_factory=dict)

    @property
    def settings(self) -> dict[str, Any]:
        return settings_of(self._config)

    def model_name(self) -> str:
        return self._config.model_config.model

    def location(self) -> Location:
        return Location.of(self.model_name(), self._config.model_config.revision, self._config.load_config.download_dir)

    def may_hold_only_dense_layers(self) -> bool:
        return self._config.parallel_config.pipeline_parallel_size > 1 and self._config.model_config.is_moe

    def place_on_host(self) -> tuple[int, int]:
        parallel = self._config.parallel_config
        size, replicas = parallel.local_world_size, max(parallel.data_parallel_size_local, 1)
        return (parallel.data_parallel_rank_local or 0) % replicas * size + self._local_rank % size, replicas * size

    def spans_hosts(self) -> bool:
        return self._config.parallel_config.nnodes > 1

    def may_sleep(self) -> bool:
        return bool(self._config.model_config and self._config.model_config.enable_sleep_mode)

    def engine_device(self) -> EngineDevice:
        uses_graphs = self._config.compilation_config.cudagraph_mode != private("CUDAGraphMode").NONE
        is_on_cpu = private("current_platform").is_cpu()
        return EngineDevice(
            is_cuda=private("current_platform").is_cuda(),
            is_rocm=private("current_platform").is_rocm(),
            flag_for_no_graphs="--enforce-eager" if uses_graphs else None,
            max_batch_tokens=self._config.scheduler_config.max_num_batched_tokens,
            needs=lambda: {workload.UNLOADED: self._unloaded_bytes, **self._needs(uses_graphs)},
            needs_whole_cache=self._knows_the_least_cache(),
            draft_layers=lambda: len(draft.moe_layers) if (draft := self._draft(self._model())) else 0,
            ram_needs=lambda: workload.ram_needs(lambda: self._needs(uses_graphs, is_on_gpu=False), not is_on_cpu),
            takes_free_ram=is_on_cpu and not self._config.cache_config.kv_cache_memory_bytes,
            flags_for_room="--max-model-len or --kv-cache-memory-bytes, --max-num-batched-tokens or --max-num-seqs",
        )

    def _knows_the_least_cache(self) -> bool:
        """It is unknown with a context of whatever fits, and with a kind of cache that the plugin's sums lack."""
        config = self._config
        return (
            config.model_config.original_max_model_len != -1
            and config.cache_config.cache_dtype in ("auto", "bfloat16", "float16", *FP8_CACHES)
            and config.parallel_config.decode_context_parallel_size == 1
        )

    def _model(self) -> Architecture:
        return Architecture.parse(self._config.model_config.hf_config.to_dict())

    def _needs(self, uses_graphs: bool, is_on_gpu: bool = True) -> Needs:
        config, cache, scheduler = self._config, self._config.cache_config, self._config.scheduler_config
        model, item_bytes = self._model(), config.model_config.dtype.itemsize
        parallel, stages = config.parallel_config, config.parallel_config.pipeline_parallel_size
        work = workload.Workload(
            model,
            context=config.model_config.max_model_len,
            batch_tokens=scheduler.max_num_batched_tokens,
            requests=scheduler.max_num_seqs,
            ranks=parallel.tensor_parallel_size,
            partition=rules.VLLM.partition(model, stages),
            stage=parallel.rank % parallel.world_size * stages // parallel.world_size,
            item_bytes=item_bytes,
            cache_item_bytes=1 if cache.cache_dtype in FP8_CACHES else item_bytes,
            uses_graphs=uses_graphs,
            is_on_gpu=is_on_gpu,
            draft=self._draft(model),
        )
        if cache.kv_cache_memory_bytes:  # which overrides the utilization
            return {**rules.needs(work, cache.kv_cache_memory_bytes), **self._lora_needs}
        size = rules.cache_bytes(work, frees_windows=not scheduler.disable_hybrid_kv_cache_manager)
        withheld = self._worker.init_snapshot.free_memory - self._worker.requested_memory if is_on_gpu else 0
        return {**rules.needs(work, size, withheld), **self._lora_needs}

    def _draft(self, target: Architecture) -> Architecture | None:
        speculative = self._config.speculative_config
        draft = speculative and speculative.draft_model_config
        if draft is None or draft is self._config.model_config:  # as with n-grams
            return None
        is_within = speculative.method == "mtp" or draft.model == self.model_name()
        return target.predicting_layers() if is_within else Architecture.parse(draft.hf_config.to_dict())

    @contextlib.contextmanager
    def _sparing_experts(self, loader: Loader) -> Iterator[None]:
        module, reader = private("default_loader"), private("DefaultModelLoader")
        download = sparing_experts(module.download_weights_from_hf, loader, lambda name: name == self.model_name())
        stock_prepare = reader._prepare_weights

        def prepare(
            own: Any,
            model_name_or_path: str,
            subfolder: Any,
            revision: Any,
            fall_back_to_pt: Any,
            allow_patterns_overrides: Any,
        ) -> Any:
            name, patterns = model_name_or_path, allow_patterns_overrides  # which callers may give by name
            if name == self.model_name() and not (subfolder or patterns):
                name = instead_of_snapshot(loader, name, own.load_config.download_dir, own.load_config.load_format)
            return stock_prepare(own, name, subfolder, revision, fall_back_to_pt, patterns)

        with (
            patch.object(module, "download_weights_from_hf", download),
            patch.object(reader, "_prepare_weights", prepare),
        ):
            yield

    @contextlib.contextmanager
    def replacing_moe_methods(self, loader: Loader, declared: Callable[[Any], None]) -> Iterator[None]:
        routed_experts, model_loader = private("RoutedExperts"), private("BaseModelLoader")
        stock_method, stock_create = routed_experts._get_quant_method, model_loader.create_model
        stock_capture = private("layerwise").capture_layer_to_meta
        building: list[tuple[Any, Quantization]] = []  # the model, and then its draft
        is_dummy = self._config.load_config.load_format == "dummy"

        def get_quant_method(layer: Any, prefix: str, quant_config: Any, moe: Any) -> Any:
            if not building:  # for loaders that build the model their own way
                building.append((self._config.model_config, read_quantization(self._config.model_config)))
            if self._config.lora_config:  # or the previous release insists on a kernel that takes adapters
                moe.is_lora_enabled = False
            stock = None
            if not is_left_to_the_dialects(layer, quant_config, *building[-1]):
                with private("skip_checkpoint_backend_selection")(), as_if_marlin_ran_everything():
                    stock = stock_method(layer, prefix, quant_config, moe)
            shard = describe_layer(layer, stock, *building[-1], is_draft=len(building) > 1, is_dummy=is_dummy)
            if stock is None or type(stock).__name__ in REPLACED_METHODS:
                return method_class()(moe, None, shard, loader)
            if type(stock).__name__ not in CHECKPOINT_METHODS and not loader.reads_gguf(shard):
                raise refusals.unsupported_format(prefix, type(stock).__name__)
            # Loaders branch on the name of the method's class.
            return type(type(stock).__name__, (method_class(),), {})(moe, stock, shard, loader)

        def create_model(own_loader: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
            building.append((model_config, read_quantization(model_config)))
            model = stock_create(own_loader, vllm_config, model_config, prefix)
            for path, layer in model.named_modules():
                if isinstance(layer, routed_experts):
                    if not isinstance(layer.quant_method, method_class()):
                        raise refusals.runs_its_own_way(layer.layer_name)
                    layer.quant_method.served.find_router(model.get_submodule(".".join(path.split(".")[:-2])))
            # Weights that vLLM quantizes while loading have no memory yet. None will take more than a byte.
            self._unloaded_bytes = sum(parameter.numel() for parameter in model.parameters() if parameter.is_meta)
            self._lora_needs = lora.needs(model, vllm_config.lora_config)
            if dense_weights.is_hidden(model_config.hf_config):
                dense_weights.expand_while_loading(model, building[-1][1], model_config.dtype)
            declared(model)
            return model

        def capture(layer: Any) -> Any:
            """vLLM would copy the stand-ins, to restore them for a reload."""
            return ({}, {}) if isinstance(layer, routed_experts) else stock_capture(layer)

        with (
            self._sparing_experts(loader),
            patch.object(private("layerwise"), "capture_layer_to_meta", capture),
            patch.object(routed_experts, "_get_quant_method", get_quant_method),
            patch.object(model_loader, "create_model", create_model),
        ):
            yield
