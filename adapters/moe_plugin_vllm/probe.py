"""What `moe-plugin doctor` asks of vLLM, in a process of its own."""

import os
from pathlib import Path

from moe_plugin_vllm import seam
from moe_plugin_vllm.names import private

WITHOUT_DEVICE = "Check the GPU's driver. With no GPU, install vLLM's build for CPUs."


def device() -> str | None:
    """Return the kind of device on which vLLM would run the rest of a model, if any."""
    platform = private("current_platform")
    kinds = {"cuda": platform.is_cuda, "rocm": platform.is_rocm, "cpu": platform.is_cpu}
    return next((kind for kind, is_used in kinds.items() if is_used()), None)


def attach() -> None:
    """Load the plugin into vLLM. Raise PluginError if a name is missing."""
    seam.install()
    private.check()


def prompt_logprobs(model: Path, prompt: list[int]) -> list[float]:
    """Start vLLM on a tiny model, and return the logprob of each token of the prompt after its first."""
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
    from vllm import LLM, SamplingParams

    llm = LLM(
        str(model),
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=256,
        max_num_seqs=2,
        kv_cache_memory_bytes=128 << 20,
        gpu_memory_utilization=0.1,  # so that it starts beside a server
    )
    sampling = SamplingParams(max_tokens=2, temperature=0, prompt_logprobs=0, ignore_eos=True, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
    return [entry[token].logprob for token, entry in zip(prompt[1:], output.prompt_logprobs[1:], strict=True)]
