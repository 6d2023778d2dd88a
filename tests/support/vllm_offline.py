"""Runs vLLM's `LLM` in a fresh process, forked from one that has done the imports, which are most of a start."""

import gc
import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor

import torch
from vllm.model_executor.models import registry

import vllm

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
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


class EngineError(RuntimeError):
    pass


def in_fresh_process(function, *arguments, **options):
    with ProcessPoolExecutor(1, _context) as executor:
        return executor.submit(_reporting_errors, function, *arguments, **options).result()


def _reporting_errors(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except Exception as error:
        traceback.print_exc()
        raise EngineError(f"{type(error).__name__}: {error}") from None


def prompt_logprobs(folder, tokens, moe=None, **engine_options):
    """Also returns the kernels that ran, if the model is in this process."""
    return in_fresh_process(_prompt_logprobs, str(folder), tokens, {"placement": "cpu", **(moe or {})}, engine_options)


def _prompt_logprobs(folder, tokens, moe, engine_options):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    gc.freeze()  # or each of vLLM's many collections walks all that was imported
    torch.compiler.set_stance("force_eager")  # its sampler would be compiled
    registry._run_in_subprocess = lambda inspect: inspect()  # which would import everything again
    options = {
        "enforce_eager": True,
        "max_model_len": 256,
        "max_num_seqs": 2,
        "kv_cache_memory_bytes": 2**27,
        "dtype": "bfloat16",
    }
    llm = vllm.LLM(
        folder,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        additional_config={"moe_plugin": moe},
        **options | engine_options,
    )
    try:
        sampling = vllm.SamplingParams(
            max_tokens=3, temperature=0, prompt_logprobs=0, ignore_eos=True, detokenize=False
        )
        (output,) = llm.generate({"prompt_token_ids": tokens}, sampling, use_tqdm=False)
        logprobs = [entry[token].logprob for token, entry in zip(tokens[1:], output.prompt_logprobs[1:], strict=True)]
        is_local = llm.llm_engine.vllm_config.parallel_config.world_size == 1
        return logprobs, llm.apply_model(_kernels)[0] if is_local else None
    finally:
        llm.llm_engine.engine_core.shutdown()


def _kernels(model):
    methods = [getattr(module, "quant_method", None) for module in model.modules()]
    return {method.served.experts.kernel for method in methods if hasattr(method, "served")}
