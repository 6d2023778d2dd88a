"""SGLang: its release, its memory rules and its flags."""

import json
import math
from collections.abc import Mapping
from typing import Any

from moe_plugin.engines.base import ON, Engine, Flags
from moe_plugin.engines.parsers import Parsers
from moe_plugin.engines.workload import (
    ACTIVATIONS,
    CONTEXT_BYTES,
    GRAPHS,
    KV_CACHE,
    MARGIN,
    MARGIN_BYTES,
    PAGE_TOKENS,
    WITHHELD,
    Workload,
)
from moe_plugin.model.architecture import Architecture
from moe_plugin.model.config import Config
from moe_plugin.util.budget import Budget, Needs

_STATES = 5  # Mamba states for each request, with its checkpoints
# SGLang sizes its cache before the model runs, so only the weights can turn out larger. The usual margin is withheld.
_CACHE_MARGIN_BYTES = 192 << 20
# These build no encoder if their config has language_model_only.
_ENCODERS_ARE_OPTIONAL = (
    "DeepseekV4",
    "Gemma4",
    "HYV4Flash",
    "KimiK3",
    "MiniMaxM3",
    "Qwen3VL",
    "Qwen3_5",
    "Qwen4",
    "Step5",
)
_INDEX_BYTES = 64  # of SGLang's tables for each token that its cache holds, which it allocates beside the cache
# These hand routed_scaling_factor to their experts, and off CUDA the adapter does not know if they apply it too.
_UNKNOWN_SCALING = ("Bailing", "Beam", "Dots3", "HYV4Flash", "LLaDA2", "MiMoV2", "MiniCPM5", "Nemotron4")
_NOTHING_COMPRESSED = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}, "ignore": []}


class Sglang(Engine):
    title = "SGLang"
    distribution = "sglang"
    tested_version = "1.0.1"
    plugin_filter = "SGLANG_PLUGINS"
    command = ("sglang", "serve", "--model-path")
    process_bytes = (960 << 20, 560 << 20)
    keeps_dense_weights_in_ram = True
    partition_variable = "SGLANG_PP_LAYER_PARTITION"
    balance_variable = "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"
    rotary_item_bytes = 4
    ram_beside_prefix_cache = 10 << 30
    lacks_drafts_of = ("MiniMax",)
    runs_its_own_experts = ("Afmoe", "Dbrx", "DeepseekFor", "Ergo", "QuantMixtral", "XverseMoe")

    def planned_needs(self, work: Workload, room: int = 0) -> Needs:
        # The cache takes whatever the experts leave, so its tables may have to index all of the room.
        for_a_token = max(stage.cache_bytes(1, 0) for stage in work.of_each_stage)
        tables = max(room, 0) // max(for_a_token, 4 * _INDEX_BYTES) * _INDEX_BYTES
        withheld = sum(_running_needs(work).values()) + MARGIN_BYTES + tables
        return needs(work, cache_bytes(work, states=mamba_states(work)), withheld)

    def sizing_flags(self, work: Workload, vram: Budget) -> Flags:
        flags: Flags = {"--chunked-prefill-size": work.batch_tokens, "--max-running-requests": work.requests}
        states = mamba_states(work)
        if states:
            flags["--max-mamba-cache-size"] = states
        if work.is_on_gpu:
            # SGLang's own rule withholds 1.5 MiB for each token of a chunk, whatever the model.
            withheld = sum(vram.needs[name] for name in (ACTIVATIONS, GRAPHS, WITHHELD))
            share = withheld / (max(vram.available, vram.needed) - CONTEXT_BYTES)
            flags["--mem-fraction-static"] = math.ceil(1000 * (1 - share)) / 1000
        return flags

    def flags(self, work: Workload, vram: Budget, has_fp8_dense: bool) -> Flags:
        config = work.model.config
        # It has no flag for fp8 dense weights, but takes this key of a compressed-tensors config, given whole.
        with_fp8 = (config.quantization_config or _NOTHING_COMPRESSED) | {
            "linear_fp8_config": {"activation_scheme": "dynamic"}
        }
        overrides: dict[str, object] = {"quantization_config": with_fp8} if has_fp8_dense else {}
        if config.vision and not work.takes_images:  # its flag of that name is refused for most models
            overrides["language_model_only"] = True
        draft = {
            "--speculative-algorithm": "EAGLE",
            "--speculative-num-steps": work.draft_tokens,
            "--speculative-eagle-topk": 1,
            "--speculative-num-draft-tokens": work.draft_tokens + 1,
        }
        return {
            "--context-length": work.context,
            **self.sizing_flags(work, vram),
            **({} if work.is_on_gpu else {"--device": "cpu", "--max-total-tokens": work.context}),
            "--json-model-override-args": json.dumps(overrides, separators=(",", ":")) if overrides else None,
            "--kv-cache-dtype": "fp8_e4m3" if work.cache_item_bytes == 1 else None,
            **(draft if work.draft else {}),
            # Qwen's tables stay in RAM by default.
            "--engram-config": '{"placement":"cpu"}' if config.engram_num_embeddings and work.is_on_gpu else None,
        }

    def agent_flags(self, parsers: Parsers) -> Flags:
        return {
            "--tool-call-parser": parsers.tools or None,
            "--reasoning-parser": parsers.reasoning or None,
            "--enable-cache-report": ON,
        }

    def prefix_cache_in_ram_flags(self, size: int, ranks: int) -> Flags:
        return {"--enable-hierarchical-cache": ON, "--hicache-size": max(size // ranks // 10**9, 1)}

    def may_keep_prefix_cache_in_ram(self, model: Architecture) -> bool:
        return not model.config.delta_heads  # with KDA attention, that would cost the quick hand-off

    def refusal_of_experts(self, model: Architecture, is_on_gpu: bool) -> str | None:
        name = model.class_name
        config = model.config
        if config.quantization_config.get("quant_method") == "mxfp4" and config.model_type != "gpt_oss":
            return "SGLang takes quant_method mxfp4 only for gpt-oss"
        if "MXFP4" in str(config.quantization_config.get("quant_algo")):
            return "SGLang does not load ModelOpt's MXFP4"
        if not is_on_gpu and name.startswith(_UNKNOWN_SCALING) and config.routed_scaling_factor != 1:
            return f"on a CPU, it is not known whether SGLang's {name} applies routed_scaling_factor itself"
        return None

    def refusal_on_gpu(self, model_type: str, quantization: Mapping[str, Any], capability: int | None) -> str | None:
        is_mxfp8 = quantization.get("quant_method") == "mxfp8" or quantization.get("quant_algo") == "MXFP8"
        if is_mxfp8 and capability and capability < 100:
            return f"SGLang does not load MXFP8 checkpoints on sm_{capability}. Use vLLM, or a GPU from sm_100 on."
        return None

    def loads_encoders(self, model: Architecture, takes_images: bool) -> bool:
        if model.config.model_type.startswith("llama4"):  # without --enable-multimodal
            return False
        return takes_images or not model.class_name.startswith(_ENCODERS_ARE_OPTIONAL)

    def keeps_tables_in_ram(self, config: Config) -> bool:
        return super().keeps_tables_in_ram(config) and not (config.ple_layer_ids and config.dtype == "float16")

    def refusal_of_fp8_dense(self, config: Config) -> str | None:
        is_compressed = config.quantization_config.get("quant_method") == "compressed-tensors"
        if not config.quantization_config or (is_compressed and not config.quantization.expands_dense_weights):
            return None
        return (
            "SGLang can quantize the dense weights alone only in a 16-bit checkpoint, or in one of compressed-tensors "
            "that it has kernels for. Use --dense int8, or --engine vllm."
        )


SGLANG = Sglang()


def mamba_states(work: Workload) -> int | None:
    """Return how many Mamba states let all the requests run at once, or None for a model that has none."""
    return _STATES * work.requests if any(stage.state_bytes for stage in work.of_each_stage) else None


def cache_bytes(work: Workload, window_ratio: float = 0.8, state_ratio: float = 0.9, states: int | None = None) -> int:
    """Return the bytes to leave for the KV cache and the Mamba states.

    Every stage of a pipeline gets as many bytes as the fullest GPU has left, so each must leave the most.
    """
    return max(_pool_bytes(stage, window_ratio, state_ratio, states) for stage in work.of_each_stage)


def _pool_bytes(work: Workload, window_ratio: float, state_ratio: float, states: int | None) -> int:
    """Return the size of one stage's memory pool.

    SGLang divides its pool by fixed ratios, unless it is given a number of states. One more state is padding.
    """
    tokens = work.context + PAGE_TOKENS
    if work.is_on_gpu and work.cache_bytes(0, 1):  # or the windows' part of the pool would cut every chunk short
        tokens = max(tokens, int((work.batch_tokens + work.model.config.window + PAGE_TOKENS) / window_ratio))
    size = work.cache_bytes(tokens, int(window_ratio * tokens))
    if not work.state_bytes:
        return size
    verified = (work.requests + 1) * (work.draft_tokens + 1) if work.draft_tokens else 0
    state_bytes = ((states or _STATES * work.requests) + 1 + verified) * work.state_bytes
    return size + state_bytes if states else int(max(size, state_bytes / state_ratio) * (1 + state_ratio))


def _running_needs(work: Workload) -> Needs:
    """Return the activations, kernels and graphs. On most cards, SGLang's later chunks do not unpack a latent cache."""
    running = work.running_needs(uses_flashinfer=True)
    absorbed = work.chunk_bytes(max(layer.mixer.absorbed for layer in work.model.layers)) if work.is_on_gpu else 0
    return {**running, ACTIVATIONS: max(running[ACTIVATIONS], absorbed)}


def needs(work: Workload, cache_bytes: int, withheld: int, shares_early: bool = True) -> Needs:
    """Return what a rank will allocate beside the weights.

    `withheld` is what --mem-fraction-static leaves for activations and graphs. `shares_early` says that a draft of one
    layer frees its embedding and head before the cache is sized.
    """
    running = _running_needs(work)
    spare = max(withheld - sum(running.values()), 0)
    later = {KV_CACHE: cache_bytes, **running, WITHHELD: spare, MARGIN: _CACHE_MARGIN_BYTES}
    return work.with_weights(later, shares_early and work.model.config.mtp_layers <= 1)
