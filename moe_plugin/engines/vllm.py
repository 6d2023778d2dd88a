"""vLLM: its release, its memory rules and its flags."""

from collections.abc import Mapping
from typing import Any

from moe_plugin.engines.base import Engine, Flags
from moe_plugin.engines.workload import ACTIVATIONS, KV_CACHE, PAGE_TOKENS, WITHHELD, Workload
from moe_plugin.model.architecture import Architecture
from moe_plugin.util.budget import Budget, Needs

ONLINE = "online"  # the method that quantizes while loading, and only what other flags name
# vLLM leaves the larger of these unused, even with a utilization of 1.
_FLOOR_BYTES, _SHARE_OF_ACTIVATIONS = 1 << 30, 0.75
_STATES = 3
_PADDING = 1.25  # of the pages that hold DeepSeek-V4's uncompressed tokens, to the size of its other pages
_LOGIT_ROWS = 1024  # of a prompt at a time, for its logprobs. vLLM keeps room for them, asked for or not.


class Vllm(Engine):
    title, distribution, tested_version, plugin_filter = "vLLM", "vllm", "0.36.0", "VLLM_PLUGINS"
    command, process_bytes, splits_latent_prompts_on_cpu = ("vllm", "serve"), (1440 << 20, 800 << 20), False
    finds_transformers_class_by_type = True
    partition_variable, last_stages_without_extra_layer = "VLLM_PP_LAYER_PARTITION", 1
    lacks_drafts_of = ("MiniMaxM2",)
    runs_its_own_experts = ("HfMoondream", "Inkling2", "MiniCPMFor", "Moondream3")

    def planned_needs(self, work: Workload, room: int = 0) -> Needs:
        return needs(work, cache_bytes(work))

    def sizing_flags(self, work: Workload, vram: Budget) -> Flags:
        return {"--max-num-batched-tokens": work.batch_tokens, "--max-num-seqs": work.requests}

    def flags(self, work: Workload, vram: Budget, has_fp8_dense: bool) -> Flags:
        config = work.model.config
        sees_no_quantization = not config.quantization_config or config.quantization.expands_dense_weights
        return {
            "--max-model-len": work.context,
            **self.sizing_flags(work, vram),
            # On a CPU, either engine would otherwise give the cache most of the RAM.
            "--kv-cache-memory-bytes": None if work.is_on_gpu else cache_bytes(work),
            # Without a method to add to, vLLM 0.35 passes over the next flag.
            "--quantization": ONLINE if has_fp8_dense and sees_no_quantization else None,
            # Scales by channel would need sm_89.
            "--quantization-config.linear": "fp8_per_block" if has_fp8_dense else None,
            "--kv-cache-dtype": "fp8" if work.cache_item_bytes == 1 else None,
            "--speculative-config": '{"method":"mtp","num_speculative_tokens":1}' if work.draft else None,
        }

    def refusal_of_experts(self, model: Architecture, is_on_gpu: bool) -> str | None:
        name, config = model.class_name, model.config
        is_plain_silu = config.activation in ("", "silu", "swish") and not config.has_clamp
        if name and name not in self.model_classes and not is_plain_silu:
            return f"vLLM has {name} only through transformers, and would then take its activation for plain silu"
        return None

    def refusal_on_gpu(self, model_type: str, quantization: Mapping[str, Any], architecture: int | None) -> str | None:
        if model_type == "deepseek_v4" and architecture and architecture < 90:
            instead = "Use a GPU from sm_90 on, or try SGLang."
            return f"vLLM has no attention kernel for DeepSeek-V4 on sm_{architecture}. {instead}"
        return super().refusal_on_gpu(model_type, quantization, architecture)


VLLM = Vllm()


def cache_bytes(work: Workload, frees_windows: bool = True) -> int:
    """The KV cache for one request of the whole context, without which vLLM does not start."""
    tokens, layers = work.context + PAGE_TOKENS, work.layers
    batches = len(work.of_each_stage) + 1  # that are under way at once
    in_flight = work.model.config.window + batches * work.batch_tokens + PAGE_TOKENS
    windowed = min(in_flight, tokens) if frees_windows else tokens
    waiting = 4 * sum(layer.mixer.uncompressed for layer in layers) * windowed
    size = work.cache_bytes(tokens, windowed) + int(waiting * _PADDING)
    recurrent = sum(layer.mixer.state > 0 for layer in layers)
    attending = sum(layer.mixer.kept + layer.mixer.windowed > 0 for layer in layers)
    if not (recurrent and attending):
        return size + (work.requests + _STATES) * work.state_bytes
    # A page holds a layer's state, rounded up to whole tokens. A block has a page for each layer of a group.
    page = work.state_bytes // recurrent + work.cache_bytes(PAGE_TOKENS, PAGE_TOKENS) // attending
    fewer, more = sorted((attending, recurrent))
    group = more if more < 1.5 * fewer else fewer
    attending_groups, recurrent_groups = -(-attending // group), -(-recurrent // group)
    blocks = attending_groups + _STATES * recurrent_groups + 1
    one_request = size * attending_groups * group // attending + blocks * group * page
    return max(one_request, (work.requests + 1) * group * page * work.uses_graphs)  # graphs need a block for each


def needs(work: Workload, cache_bytes: int, withheld: int = 0) -> Needs:
    """`withheld` is what --gpu-memory-utilization leaves of the memory that was free at the start."""
    running = work.running_needs()
    logits = _LOGIT_ROWS * work.model.config.vocab_size * work.item_bytes * work.is_on_gpu
    activations = max(running[ACTIVATIONS], logits)
    least = max(_FLOOR_BYTES, int(_SHARE_OF_ACTIVATIONS * activations))
    return {
        **work.common_needs(),
        KV_CACHE: cache_bytes,
        **running,
        ACTIVATIONS: activations,
        WITHHELD: max(withheld, least),
    }
