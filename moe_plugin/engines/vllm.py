"""vLLM: its release, its memory rules and its flags."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from moe_plugin.engines.base import ON, Engine, Flags
from moe_plugin.engines.parsers import Parsers
from moe_plugin.engines.workload import ACTIVATIONS, KV_CACHE, PAGE_TOKENS, STATES, WITHHELD, Workload
from moe_plugin.model.architecture import Architecture
from moe_plugin.util.budget import Budget, Needs
from moe_plugin.util.rounding import ceil_div

ONLINE = "online"  # the method that quantizes while loading, and only what other flags name
# vLLM leaves the larger of these unused, even with a utilization of 1.
_FLOOR_BYTES = 1 << 30
_SHARE_OF_ACTIVATIONS = 0.75
_RUNNING_STATES = 2  # Mamba states of a request that is running. Each draft token takes another.
_STATES = 3  # of the longest request, with a checkpoint
_PADDING = 1.25  # of the pages that hold DeepSeek-V4's uncompressed tokens, to the size of its other pages
_LOGIT_ROWS = 1024  # of a prompt at a time, for its logprobs. vLLM keeps room for them, asked for or not.


class Vllm(Engine):
    title = "vLLM"
    distribution = "vllm"
    tested_version = "0.36.0"
    plugin_filter = "VLLM_PLUGINS"
    command = ("vllm", "serve")
    process_bytes = (1440 << 20, 800 << 20)
    splits_latent_prompts_on_cpu = False
    finds_transformers_class_by_type = True
    partition_variable = "VLLM_PP_LAYER_PARTITION"
    last_stages_without_extra_layer = 1
    keeps_prefix_cache_in_shared_memory = True
    lacks_drafts_of = ("MiniMaxM2",)
    runs_its_own_experts = ("HfMoondream", "Inkling2", "MiniCPMFor", "Moondream3")

    def planned_needs(self, work: Workload, room: int = 0) -> Needs:
        return needs(work, cache_bytes(work))

    def sizing_flags(self, work: Workload, vram: Budget) -> Flags:
        return {"--max-num-batched-tokens": work.batch_tokens, "--max-num-seqs": work.requests}

    def flags(self, work: Workload, vram: Budget, has_fp8_dense: bool) -> Flags:
        config = work.model.config
        sees_no_quantization = not config.quantization_config or config.quantization.expands_dense_weights
        draft = json.dumps({"method": "mtp", "num_speculative_tokens": work.draft_tokens}, separators=(",", ":"))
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
            "--speculative-config": draft if work.draft else None,
            "--language-model-only": ON if config.vision and not work.takes_images else None,
        }

    def agent_flags(self, parsers: Parsers) -> Flags:
        return {
            "--enable-auto-tool-choice": ON if parsers.tools else None,
            "--tool-call-parser": parsers.tools or None,
            "--reasoning-parser": parsers.reasoning or None,
            "--enable-prompt-tokens-details": ON,
        }

    def prefix_cache_in_ram_flags(self, size: int, ranks: int) -> Flags:
        return {"--kv-offloading-size": size >> 30}

    def refusal_of_experts(self, model: Architecture, is_on_gpu: bool) -> str | None:
        name = model.class_name
        config = model.config
        is_plain_silu = config.activation in ("", "silu", "swish") and not config.has_clamp
        if name and name not in self.model_classes and not is_plain_silu:
            return f"vLLM has {name} only through transformers, and would then take its activation for plain silu"
        return None

    def refusal_on_gpu(self, model_type: str, quantization: Mapping[str, Any], capability: int | None) -> str | None:
        if model_type == "deepseek_v4" and capability and capability < 90:
            instead = "Use a GPU from sm_90 on, or try SGLang."
            return f"vLLM has no attention kernel for DeepSeek-V4 on sm_{capability}. {instead}"
        return super().refusal_on_gpu(model_type, quantization, capability)


VLLM = Vllm()


def cache_bytes(work: Workload, frees_windows: bool = True) -> int:
    """Return the size of the KV cache for one request of the whole context, without which vLLM does not start."""
    tokens = work.context + PAGE_TOKENS
    layers = work.layers
    batches = len(work.of_each_stage) + 1  # that are under way at once
    in_flight = work.model.config.window + batches * work.batch_tokens + PAGE_TOKENS
    windowed = min(in_flight, tokens) if frees_windows else tokens
    waiting = 4 * sum(layer.mixer.uncompressed for layer in layers) * windowed
    size = work.cache_bytes(tokens, windowed) + int(waiting * _PADDING)
    blocks = _Blocks.of(work)
    if not blocks:
        return size + (work.requests + _STATES + work.draft_tokens) * work.state_bytes
    count = blocks.attending_groups + (_STATES + work.draft_tokens) * blocks.recurrent_groups + 1
    one_request = int(size * blocks.padding) + count * blocks.size
    if not work.uses_graphs:
        return one_request
    return max(one_request, (work.requests + 1) * blocks.size)  # graphs need a block for each request


@dataclass(frozen=True)
class _Blocks:
    """The one pool of a model with both attention and states. Its layers form groups, and a block serves one group."""

    size: int
    attending_groups: int
    recurrent_groups: int
    padding: float  # by which the attention layers' cache grows when their last group is filled up

    @classmethod
    def of(cls, work: Workload) -> Self | None:
        """Return the pool's blocks, or None for a model that lacks either kind of layer."""
        recurrent = sum(1 for layer in work.cached_layers if layer.mixer.state > 0)
        attending = sum(1 for layer in work.cached_layers if layer.mixer.kept + layer.mixer.windowed > 0)
        if not (recurrent and attending):
            return None
        # A page holds a layer's state, rounded up to whole tokens. A block has a page for each layer of a group.
        page = work.state_bytes // recurrent + work.cache_bytes(PAGE_TOKENS, PAGE_TOKENS) // attending
        fewer, more = sorted((attending, recurrent))
        group = more if more < 1.5 * fewer else fewer
        attending_groups = ceil_div(attending, group)
        return cls(group * page, attending_groups, ceil_div(recurrent, group), attending_groups * group / attending)


def _further_states(work: Workload) -> int:
    """Return the bytes of states with which the other requests can run beside the longest."""
    blocks = _Blocks.of(work)
    if not (blocks and work.is_on_gpu):
        return 0
    return (work.requests - 1) * (_RUNNING_STATES + work.draft_tokens) * blocks.recurrent_groups * blocks.size


def needs(work: Workload, cache_bytes: int, withheld: int = 0, adds_states: bool = True) -> Needs:
    """Return what a rank will allocate beside the weights.

    `withheld` is what --gpu-memory-utilization leaves of the memory that was free at the start. `adds_states` makes
    the cache larger by the states of all requests but the first.
    """
    running = work.running_needs(uses_flashinfer=work.cache_item_bytes == 1)
    logits = _LOGIT_ROWS * work.model.config.vocab_size * work.item_bytes if work.is_on_gpu else 0
    measured = max(work.first_chunk_bytes, logits)  # by vLLM's warm-up
    return work.with_weights(
        {
            KV_CACHE: cache_bytes,
            STATES: _further_states(work) if adds_states else 0,
            **running,
            ACTIVATIONS: max(running[ACTIVATIONS], logits),
            WITHHELD: max(withheld, _FLOOR_BYTES, int(_SHARE_OF_ACTIVATIONS * measured)),
        }
    )
