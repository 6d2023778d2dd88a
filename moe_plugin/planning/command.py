"""The command that starts a server as planned."""

import math

from moe_plugin.planning.engine_needs import ACTIVATIONS, GRAPHS, KV_CACHE, WITHHELD
from moe_plugin.planning.plan import CUDA_CONTEXT_BYTES, Plan

_STARTS = {"vllm": ("vllm", "serve"), "sglang": ("sglang", "serve", "--model-path")}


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


def _vllm_flags(plan: Plan) -> dict[str, object]:
    work = plan.work
    return {
        "--max-model-len": work.context,
        "--max-num-batched-tokens": work.batch_tokens,
        "--max-num-seqs": work.requests,
        # On a CPU, either engine would otherwise give the cache most of the RAM.
        "--kv-cache-memory-bytes": None if plan.request.vram else plan.ram.needs[KV_CACHE] // work.ranks,
    }


def _sglang_flags(plan: Plan) -> dict[str, object]:
    work, vram = plan.work, plan.vram
    flags = {
        "--context-length": work.context,
        "--chunked-prefill-size": work.batch_tokens,
        "--max-running-requests": work.requests,
    }
    if not plan.request.vram:
        return {**flags, "--device": "cpu", "--max-total-tokens": work.context}
    # SGLang's own rule withholds 1.5 MiB for each token of a chunk, whatever the model.
    withheld = sum(vram.needs[name] for name in (ACTIVATIONS, GRAPHS, WITHHELD))
    share = withheld / (max(vram.available, vram.needed) - CUDA_CONTEXT_BYTES)
    return {**flags, "--mem-fraction-static": math.ceil(1000 * (1 - share)) / 1000}
