"""Reads and adjusts vLLM's options, before any worker starts."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch

from moe_plugin.engines.vllm import ONLINE, VLLM
from moe_plugin.serving.dense import config as dense_config
from moe_plugin.serving.dense import hidden_quantization
from moe_plugin.serving.frontend import gguf_model, refusals, sizing
from moe_plugin_vllm.names import CONFLICTS, PROMPT_CAPTURE_SIZES, private

FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_e5m2")
# Settings travel in vLLM's config, which reaches every worker and is part of the key of its compile cache.
_CONFIG_KEY = "moe_plugin"
# With it, models leave their scaling and their shared experts to AITER's kernel.
_AITER = "AITER's MoE (VLLM_ROCM_USE_AITER_MOE=0 turns it off)"


@dataclass
class Arguments:
    """vLLM's EngineArgs, behind the interface `frontend.arguments.Arguments`."""

    _engine: Any
    numa_flag: str = "--numa-bind"
    _first_model: str = ""  # whose config vLLM has read

    @property
    def settings(self) -> dict[str, Any]:
        return settings_of(self._engine)

    def store(self, settings: dict[str, Any]) -> None:
        self._engine.additional_config = {**self._engine.additional_config, _CONFIG_KEY: settings}

    @property
    def model(self) -> str:
        return self._engine.model

    def serve_gguf_model(self, model: gguf_model.GgufModel) -> None:
        engine = self._engine
        engine.served_model_name = engine.served_model_name or engine.model
        if engine.tokenizer in (None, engine.model):
            engine.tokenizer = str(model.tokenizer)
        if engine.generation_config == "auto":
            engine.generation_config = str(model.tokenizer)
        engine.model = model.original

    def check_engine(self) -> None:
        private.check_release()

    def conflicts(self) -> list[str]:
        engine = self._engine
        given = [
            f"--{name.replace('_', '-')}"
            for name, allowed in CONFLICTS.items()
            if getattr(engine, name) not in (allowed, None)
        ]
        extra = engine.additional_config if isinstance(engine.additional_config, dict) else {}
        kernels = engine.kernel_config if isinstance(engine.kernel_config, dict) else vars(engine.kernel_config)
        bypasses = [
            ("decode_backend", extra),
            *((key, kernels) for key in ("decode_backend", "moe_backend", "monokernel")),
        ]
        given += [f"{key}={config[key]}" for key, config in bypasses if config.get(key) not in (None, False, "auto")]
        variables = private("envs")
        uses_aiter = variables.VLLM_ROCM_USE_AITER and variables.VLLM_ROCM_USE_AITER_MOE
        if uses_aiter and private("current_platform").is_rocm():
            given.append(_AITER)
        return given

    def batch_invariance_flag(self) -> str | None:
        return batch_invariance_flag()

    def leave_experts_to_the_plugin(self) -> None:
        """Do nothing. vLLM chooses kernels in each layer's method, so replacing that is enough."""

    def is_on_cpu(self) -> bool:
        return private("current_platform").is_cpu()

    def compute_capability(self) -> int | None:
        platform = private("current_platform")
        capability = platform.get_device_capability() if platform.is_cuda() else None
        return 10 * capability.major + capability.minor if capability else None

    def turn_off_cuda_graphs(self) -> None:
        self._engine.compilation_config.cudagraph_mode = private("CUDAGraphMode").NONE

    def limit_captured_prompts(self, tokens: int) -> bool:
        holders = (self._engine, self._engine.compilation_config)
        if any(getattr(holder, name, None) is not None for holder in holders for name in PROMPT_CAPTURE_SIZES):
            return False
        self._engine.compilation_config.max_prefill_cudagraph_capture_tokens = tokens
        return True

    @contextlib.contextmanager
    def adapting_to_the_model(self) -> Iterator[None]:
        """Have vLLM's config follow the model, while vLLM makes it.

        The step that sets the batch sizes is the first to see the whole model. Its patch, and that of the defaults
        which it reads, can go once a plugin may supply those. The patch of `get_config` can go once `hf_overrides`
        takes a function beside the user's own overrides, and applies it to a draft too.
        """
        step = "_set_default_max_num_seqs_and_batched_tokens_args"
        reader = private("model")
        with (
            patch.object(self._engine, step, functools.partial(self._set_batch_sizes, getattr(self._engine, step))),
            patch.object(reader, "get_config", functools.partial(self._read_config, reader.get_config)),
        ):
            yield

    def _read_config(self, stock: Callable[..., Any], model: str, *args: Any, **kwargs: Any) -> Any:
        """Return the config of a model or its draft, with the changes that its dense weights need."""
        config = stock(model, *args, **kwargs)
        engine = self._engine
        self._first_model = self._first_model or model  # any other is a draft with a checkpoint of its own
        if engine.quantization is None and model == self._first_model:
            changes = dense_config.overrides(config, self.settings["gguf"], engine.model, engine.revision)
        else:
            changes = hidden_quantization.overrides(config) if engine.quantization in (None, ONLINE) else {}
        # Older releases want an instance, of which it uses only the methods.
        object.__new__(private("ModelConfig"))._apply_dict_overrides(config, changes)
        return config

    def _set_batch_sizes(self, stock: Callable[..., None], usage: Any, model: Any, parallel: Any) -> None:
        """Have vLLM set its batch sizes, with the plan's sizes in place of its defaults.

        That way, its rules for raising or lowering the defaults still hold.
        """
        engine = self._engine
        capability = self.compute_capability()
        refusals.require_engine_support(VLLM, model.hf_config, capability)
        if capability is None or not sizing.takes_planned_sizes(self.settings):
            stock(usage, model, parallel)
            return
        vram_of = private("current_platform").get_device_total_memory
        gpus = min(parallel.world_size_across_dp, torch.cuda.device_count())
        server = sizing.Server(
            VLLM,
            model.hf_config.to_dict(),
            min([vram_of(), *map(vram_of, range(1, gpus))]),
            model.max_model_len,
            parallel.tensor_parallel_size,
            engine.max_num_batched_tokens,
            engine.max_num_seqs,
            "fp8" if engine.kv_cache_dtype in FP8_CACHES else None,
            parallel.pipeline_parallel_size,
            spans_hosts=parallel.nnodes > 1 or parallel.data_parallel_size_local < parallel.data_parallel_size,
            takes_images=takes_images(model),
            draft_tokens=_mtp_tokens(engine.speculative_config or {}),
        )
        planned = sizing.planned_flags(server, self.settings)
        if not planned:
            stock(usage, model, parallel)
            return
        unset = [name for name in ("max_num_batched_tokens", "max_num_seqs") if getattr(engine, name) is None]
        chunk, requests = planned.values()
        with patch.object(
            engine, "get_batch_defaults", return_value=({usage: max(chunk, requests)}, {usage: requests})
        ):
            stock(usage, model, parallel)
        sizing.report({f"--{name.replace('_', '-')}": getattr(engine, name) for name in unset})

    def keep_a_lone_cpu_worker_in_the_engine(self) -> None:
        """Have a server on a CPU run its one worker in the engine's own process, as it does on a GPU.

        Otherwise that process spins while the worker computes, and takes a core from it. The variable changes nothing
        else in a server, but `LLM` would lose its process too.
        """
        engine = self._engine
        ranks = engine.tensor_parallel_size * engine.pipeline_parallel_size * engine.data_parallel_size
        is_bound_by_the_user = private("envs").VLLM_CPU_OMP_THREADS_BIND not in ("auto", "nobind")
        if self.is_on_cpu() and ranks == 1 and not (engine.distributed_executor_backend or is_bound_by_the_user):
            os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")

    def turn_off_automatic_numa_binding(self) -> bool:
        engine = self._engine
        is_automatic = engine.numa_bind is None and not engine.numa_bind_nodes and not engine.numa_bind_cpus
        if is_automatic:
            engine.numa_bind = False
        return is_automatic


def takes_images(model_config: Any) -> bool:
    """Return whether a server takes images or video, which --language-model-only and --limit-mm-per-prompt rule out."""
    media = model_config.multimodal_config
    return not media or any(map(media.get_limit_per_prompt, ("image", "video")))


def _mtp_tokens(speculative: dict[str, Any]) -> int:
    """Return how many tokens --speculative-config has the model's own MTP layers guess."""
    is_mtp = str(speculative.get("method")).endswith("mtp")
    return (speculative.get("num_speculative_tokens") or 1) if is_mtp else 0


def batch_invariance_flag() -> str | None:
    return "VLLM_BATCH_INVARIANT" if private("envs").VLLM_BATCH_INVARIANT else None


def settings_of(holder: Any) -> dict[str, Any]:
    """Return the plugin's settings from an EngineArgs or a VllmConfig. They are empty if it was not asked for."""
    return holder.additional_config.get(_CONFIG_KEY, {}) if isinstance(holder.additional_config, dict) else {}
