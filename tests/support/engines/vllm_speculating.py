"""Greedy decoding on vLLM's usual CPU runner, which can speculate. Its kernels run on Triton's interpreter.

vLLM looks for Triton as it is imported, so this takes a process of its own, which forks for each run.
"""

import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

from support.tools import ROOT

# With no device visible, vLLM accepts a Triton that has no driver.
_VARIABLES = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def decode(prompt, new_tokens, runs):
    """Return the tokens of each run, and how many were drafted and accepted.

    A run is a checkpoint's folder, a speculative config or None, and optionally a GGUF file.
    """
    request = json.dumps([prompt, new_tokens, runs], default=str)
    command = [sys.executable, "-m", __name__, request]
    result = subprocess.run(command, cwd=ROOT / "tests", env=os.environ | _VARIABLES, capture_output=True, text=True)
    print(result.stderr[-20000:])
    result.check_returncode()
    return [SimpleNamespace(**run) for run in json.loads(result.stdout.splitlines()[-1])]


def _run(prompt, new_tokens, folder, draft, gguf=None):
    import vllm

    llm = vllm.LLM(
        folder,
        skip_tokenizer_init=True,
        enforce_eager=True,
        dtype="float32",  # in bf16, a wider step would round the dense layers otherwise
        max_model_len=256,
        max_num_batched_tokens=256,
        max_num_seqs=1,
        kv_cache_memory_bytes=2**24,
        disable_log_stats=False,
        speculative_config=draft,
        kernel_config={"enable_jit_warmup": False},
        additional_config={"moe_plugin": {"placement": "cpu", "gguf": gguf}},
    )
    with contextlib.ExitStack() as stack:
        stack.callback(llm.llm_engine.engine_core.shutdown)
        sampling = vllm.SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True, detokenize=False)
        (output,) = llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
        counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    return {
        "tokens": output.outputs[0].token_ids,
        "drafted": counts.get("vllm:spec_decode_num_draft_tokens", 0),
        "accepted": counts.get("vllm:spec_decode_num_accepted_tokens", 0),
    }


def _main(prompt, new_tokens, runs):
    import torch
    import vllm.entrypoints.llm
    import vllm.v1.worker.cpu_worker  # noqa: F401
    from vllm.model_executor.models import glm4_moe_mtp, registry  # noqa: F401

    torch.compiler.set_stance("force_eager")
    registry._run_in_subprocess = lambda inspect: inspect()
    results = []
    for run in runs:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
            results.append(executor.submit(_run, prompt, new_tokens, *run).result())
    print(json.dumps(results))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
