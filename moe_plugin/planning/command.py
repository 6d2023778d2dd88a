"""The command that starts a server as planned."""

import json
import math

from moe_plugin.planning.config import Config
from moe_plugin.planning.engine_needs import ACTIVATIONS, GRAPHS, KV_CACHE, WITHHELD, sglang_states
from moe_plugin.planning.plan import CUDA_CONTEXT_BYTES, DENSE, Plan

_STARTS = {"vllm": ("vllm", "serve"), "sglang": ("sglang", "serve", "--model-path")}
_INDEX_BYTES = 64  # of SGLang's tables for each token that its cache holds, which it allocates beside the cache


def launch_command(plan: Plan) -> list[str]:
    request, model = plan.request, plan.request.model
    flags = {
        "--host": "127.0.0.1",
        "--moe-placement": plan.placement,
        "--moe-adapt": "off" if plan.placement == "hybrid" and not plan.adapts else None,
        "--moe-quantize": request.quantize,
        "--moe-gguf": model.gguf,
        "--tensor-parallel-size": request.ranks if request.ranks > 1 else None,
        **(_vllm_flags(plan) if request.engine == "vllm" else _sglang_flags(plan)),
    }
    words = [str(word) for flag, value in flags.items() if value is not None for word in (flag, value)]
    has_own_code = bool(model.architecture.config.auto_map)
    return [*_STARTS[request.engine], model.name, *words, *["--trust-remote-code"] * has_own_code]


def sizing_flags(plan: Plan) -> dict[str, object]:
    """The sizes that the plan has chosen, where the engine would choose others."""
    work, vram = plan.work, plan.vram
    if plan.request.engine == "vllm":
        return {"--max-num-batched-tokens": work.batch_tokens, "--max-num-seqs": work.requests}
    flags: dict[str, object] = {"--chunked-prefill-size": work.batch_tokens, "--max-running-requests": work.requests}
    if states := sglang_states(work):
        flags["--max-mamba-cache-size"] = states
    if plan.request.vram:
        # SGLang's own rule withholds 1.5 MiB for each token of a chunk, whatever the model.
        most_tokens = max(vram.available - vram.needs[DENSE], 0) // max(work.cache_bytes(1, 0), 4 * _INDEX_BYTES)
        withheld = sum(vram.needs[name] for name in (ACTIVATIONS, GRAPHS, WITHHELD)) + most_tokens * _INDEX_BYTES
        share = withheld / (max(vram.available, vram.needed) - CUDA_CONTEXT_BYTES)
        flags["--mem-fraction-static"] = math.ceil(1000 * (1 - share)) / 1000
    return flags


def _vllm_flags(plan: Plan) -> dict[str, object]:
    request, work = plan.request, plan.work
    return {
        "--max-model-len": work.context,
        **sizing_flags(plan),
        # On a CPU, either engine would otherwise give the cache most of the RAM.
        "--kv-cache-memory-bytes": None if request.vram else plan.ram.needs[KV_CACHE] // work.ranks,
        # Scales by channel would need sm_89.
        "--quantization-config.linear": request.dense and "fp8_per_block",
        "--kv-cache-dtype": request.kv_cache,
    }


def _sglang_flags(plan: Plan) -> dict[str, object]:
    request, work = plan.request, plan.work
    return {
        "--context-length": work.context,
        **sizing_flags(plan),
        **({} if request.vram else {"--device": "cpu", "--max-total-tokens": work.context}),
        "--json-model-override-args": request.dense and _with_dense_in_fp8(request.model.architecture.config),
        "--kv-cache-dtype": request.kv_cache and "fp8_e4m3",
    }


def _with_dense_in_fp8(config: Config) -> str:
    """SGLang has no flag for it, but takes this key of a compressed-tensors config, which must be given whole."""
    quantization = config.quantization_config | {"linear_fp8_config": {"activation_scheme": "dynamic"}}
    return json.dumps({"quantization_config": quantization}, separators=(",", ":"))
