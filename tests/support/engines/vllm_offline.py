"""vLLM's `LLM`."""

import gc
import multiprocessing
import os
from unittest.mock import MagicMock

from support.processes import preload

preload(
    [
        "vllm.entrypoints.llm",
        "vllm.entrypoints.common.cli_args",
        "vllm.v1.engine.core",
        "vllm.v1.worker.cpu_worker",
        "vllm.v1.worker.cpu.standalone_model_runner",
        "vllm.model_executor.models.qwen3_moe",
        "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors",
    ]
)


def prompt_logprobs(folder, tokens, tp=1, ep=1, pp=1, dtype="bfloat16", reload_from=None, adapters=(), **options):
    import torch
    import vllm
    from vllm.model_executor.models import registry
    from vllm.v1.executor import multiproc_executor

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    gc.freeze()  # or each of vLLM's many collections walks all that was imported
    torch.compiler.set_stance("force_eager")  # its sampler would be compiled
    registry._run_in_subprocess = lambda inspect: inspect()  # which would import everything again
    if pp == 1:  # forked ranks skip the imports; pipelines keep vLLM's own way of starting them under test
        multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")
    if adapters:
        options["enable_lora"] = True
    llm = vllm.LLM(
        folder,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        enforce_eager=True,
        max_model_len=256,
        max_num_seqs=2,
        kv_cache_memory_bytes=2**27,
        dtype=dtype,
        tensor_parallel_size=tp * ep,
        enable_expert_parallel=ep > 1,
        pipeline_parallel_size=pp,
        **options,
    )
    try:
        if reload_from:
            try:
                llm.collective_rpc("reload_weights", kwargs={"weights_path": str(reload_from)})
            except Exception as error:
                print("reloading:", False, error, flush=True)
        return _with_each_adapter(llm, tokens, adapters) if adapters else _logprobs(llm, tokens)
    finally:
        llm.llm_engine.engine_core.shutdown()


def _logprobs(llm, tokens, adapter=None):
    import vllm

    sampling = vllm.SamplingParams(max_tokens=3, temperature=0, prompt_logprobs=0, ignore_eos=True, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": tokens}, sampling, lora_request=adapter, use_tqdm=False)
    return [entry[token].logprob for token, entry in zip(tokens[1:], output.prompt_logprobs[1:], strict=True)]


def _with_each_adapter(llm, tokens, folders):
    """vLLM's server also loads those of --lora-modules this way, before it listens."""
    from vllm.lora.request import LoRARequest

    results = {}
    for number, folder in enumerate(folders, 1):
        try:
            llm.llm_engine.add_lora(adapter := LoRARequest(folder.name, number, str(folder)))
        except Exception as error:
            if number == 1:
                raise
            results[folder.name] = str(error)
        else:
            results[folder.name] = _logprobs(llm, tokens, adapter)
    return results | {None: _logprobs(llm, tokens)}


def call_after_loading(function):
    from vllm.forward_context import set_forward_context
    from vllm.v1.worker.cpu_worker import CPUWorker

    load = CPUWorker.load_model

    def load_model(worker):
        load(worker)
        with set_forward_context(None, worker.vllm_config):
            function(worker.get_model())

    CPUWorker.load_model = load_model


def last_block(model):
    block = [module for module in model.modules() if hasattr(module, "experts")][-1]
    block.defer_shared_add = False  # Qwen3.8 would leave the sum with its shared expert to the next layer's kernel
    return block


def build_without_attention(family):
    """Gets these models past the parts of their constructors that need a GPU. Returns options for the engine."""
    import torch
    from vllm.model_executor.layers.fused_moe.router import cpu_router
    from vllm.model_executor.models import deepseek_v2
    from vllm.models.deepseek_v4.cpu import model as deepseek_v4
    from vllm.v1.worker.cpu import standalone_model_runner

    def route_without_avx512(_, logits, bias, top_k, renormalize, scoring, shared, factor, on_output):
        scores = torch.nn.functional.softplus(logits).sqrt()
        ids = (scores + bias).topk(top_k).indices
        return factor * torch.nn.functional.normalize(scores.gather(1, ids), p=1), ids.int()

    cpu_router.biased_topk_cpu = route_without_avx512
    torch.cuda.Event = MagicMock()
    standalone_model_runner.init_model_state = lambda *_: MagicMock(num_new_sampled_tokens_per_step=1)
    deepseek_v4.DeepseekV4CPUAttention = torch.nn.Identity
    if family == "glm5":
        deepseek_v2.MultiHeadLatentAttentionWrapper = torch.nn.Identity
    return {"language_model_only": True} if family == "qwen3.8" else {}
