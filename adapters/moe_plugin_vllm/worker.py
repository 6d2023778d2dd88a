"""A vLLM worker in the plugin's terms: its place among the ranks, its device, and what it will need there."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from moe_plugin.checkpoint.location import Location
from moe_plugin.engines import vllm as rules
from moe_plugin.engines import workload
from moe_plugin.host.cores import Pipeline
from moe_plugin.model.architecture import Architecture
from moe_plugin.serving.engine_device import EngineDevice
from moe_plugin.serving.loading.loader import Loader
from moe_plugin.util.budget import Needs
from moe_plugin_vllm import lora, memory
from moe_plugin_vllm.arguments import FP8_CACHES, batch_invariance_flag, settings_of, takes_images
from moe_plugin_vllm.loading import Loading
from moe_plugin_vllm.names import private


@dataclass
class Worker:
    """vLLM's worker, as `serving.worker` sees it."""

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
        size = parallel.local_world_size  # of a replica, on this host
        replicas = max(parallel.data_parallel_size_local, 1)
        replica = (parallel.data_parallel_rank_local or 0) % replicas
        return replica * size + self._local_rank % size, replicas * size

    def pipeline(self) -> Pipeline:
        parallel = self._config.parallel_config
        return Pipeline(parallel.local_world_size, parallel.world_size // parallel.pipeline_parallel_size)

    def spans_hosts(self) -> bool:
        return self._config.parallel_config.nnodes > 1

    def may_sleep(self) -> bool:
        return bool(self._config.model_config and self._config.model_config.enable_sleep_mode)

    def is_batch_invariant(self) -> bool:
        return batch_invariance_flag() is not None

    def flag_against_memory_operations(self) -> str | None:
        return None

    def loading_group(self) -> Any:
        return private("get_world_group")().cpu_group

    def turn_off_graphs(self) -> None:
        self._config.compilation_config.cudagraph_mode = private("CUDAGraphMode").NONE
        self._config.model_config.enforce_eager = True

    def engine_device(self) -> EngineDevice:
        uses_graphs = self._config.compilation_config.cudagraph_mode != private("CUDAGraphMode").NONE
        is_on_cpu = private("current_platform").is_cpu()
        return EngineDevice(
            is_cuda=private("current_platform").is_cuda(),
            is_rocm=private("current_platform").is_rocm(),
            dtype=self._config.model_config.dtype,
            uses_graphs=uses_graphs,
            max_batch_tokens=self._config.scheduler_config.max_num_batched_tokens,
            needs=lambda: {workload.UNLOADED: self._unloaded_bytes, **self._needs(uses_graphs)},
            needs_whole_cache=self._knows_the_least_cache(),
            draft_layers=self._draft_moe_layers,
            ram_needs=lambda: workload.ram_needs(lambda: self._needs(uses_graphs, is_on_gpu=False), not is_on_cpu),
            takes_free_ram=is_on_cpu and not self._config.cache_config.kv_cache_memory_bytes,
            flags_for_room="--max-model-len or --kv-cache-memory-bytes, --max-num-batched-tokens or --max-num-seqs",
        )

    def _knows_the_least_cache(self) -> bool:
        """Return whether the plugin can work out the smallest KV cache with which vLLM starts.

        It is unknown with a context of whatever fits, and with a kind of cache that the plugin's sums lack.
        """
        config = self._config
        return (
            config.model_config.original_max_model_len != -1
            and config.cache_config.cache_dtype in ("auto", "bfloat16", "float16", *FP8_CACHES)
            and config.parallel_config.decode_context_parallel_size == 1
        )

    def _draft_moe_layers(self) -> int:
        draft = self._draft(self._model())
        return len(draft.moe_layers) if draft else 0

    def _model(self) -> Architecture:
        return Architecture.parse(self._config.model_config.hf_config.to_dict())

    def _workload(self, uses_graphs: bool = True, is_on_gpu: bool = True) -> workload.Workload:
        config = self._config
        parallel = config.parallel_config
        speculative = config.speculative_config
        model = self._model()
        item_bytes = config.model_config.dtype.itemsize
        stages = parallel.pipeline_parallel_size
        return workload.Workload(
            model,
            context=config.model_config.max_model_len,
            batch_tokens=config.scheduler_config.max_num_batched_tokens,
            requests=config.scheduler_config.max_num_seqs,
            ranks=parallel.tensor_parallel_size,
            partition=rules.VLLM.partition(model, stages),
            stage=parallel.rank % parallel.world_size * stages // parallel.world_size,
            item_bytes=item_bytes,
            cache_item_bytes=1 if config.cache_config.cache_dtype in FP8_CACHES else item_bytes,
            uses_graphs=uses_graphs,
            is_on_gpu=is_on_gpu,
            draft=self._draft(model),
            draft_tokens=speculative.num_speculative_tokens if speculative else 0,
            takes_images=takes_images(config.model_config),
        )

    def _needs(self, uses_graphs: bool, is_on_gpu: bool = True) -> Needs:
        """Return what vLLM will yet allocate on its device, beside the weights."""
        work = self._workload(uses_graphs, is_on_gpu)
        fixed = self._config.cache_config.kv_cache_memory_bytes
        if fixed:  # which overrides the utilization
            return {**rules.needs(work, fixed, adds_states=False), **self._lora_needs}
        withheld = self._worker.init_snapshot.free_memory - self._worker.requested_memory if is_on_gpu else 0
        # Elsewhere the number of requests may be vLLM's own default, of hundreds.
        adds_states = private("current_platform").is_cuda()
        return {**rules.needs(work, self._cache_bytes(work), withheld, adds_states), **self._lora_needs}

    def _cache_bytes(self, work: workload.Workload) -> int:
        """Return the size of the KV cache for one request: vLLM's own figure if it has one, or else the plugin's."""
        frees_windows = not self._config.scheduler_config.disable_hybrid_kv_cache_manager
        size = rules.cache_bytes(work, frees_windows)
        asked = memory.least_cache_bytes(self._config, self._worker) if work.is_on_gpu else None
        if not asked:
            return size
        # A draft has not been built yet.
        return asked + max(size - rules.cache_bytes(replace(work, draft=None), frees_windows), 0)

    def keep_room_for_later_chunks(self) -> None:
        """Keep vLLM's KV cache from taking the room in which latent attention unpacks it."""
        with contextlib.suppress(ValueError):  # of a config that only vLLM understands
            work = self._workload()
            if work.unpacking_bytes:
                memory.keep_free(self._worker.model_runner, work.running_needs()[workload.ACTIVATIONS])

    def _draft(self, target: Architecture) -> Architecture | None:
        """Return the draft model for speculative decoding, if there is one."""
        speculative = self._config.speculative_config
        draft = speculative.draft_model_config if speculative else None
        if draft is None or draft is self._config.model_config:  # as with n-grams
            return None
        is_in_the_target = speculative.method == "mtp" or draft.model == self.model_name()
        return target.mtp_model() if is_in_the_target else Architecture.parse(draft.hf_config.to_dict())

    def replacing_moe_methods(
        self, loader: Loader, declared: Callable[[Any], None]
    ) -> contextlib.AbstractContextManager[None]:
        def measure_and_declare(model: Any) -> None:
            self._unloaded_bytes = memory.unloaded_bytes(model)
            self._lora_needs = lora.needs(model, self._config.lora_config)
            declared(model)

        return Loading(self._config, loader, measure_and_declare).in_progress()
