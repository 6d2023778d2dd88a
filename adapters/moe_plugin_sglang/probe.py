"""What `moe-plugin doctor` asks of SGLang, in a process of its own."""

import os
from pathlib import Path

from moe_plugin_sglang import hooks
from moe_plugin_sglang.names import GRAPHS_OFF, private

WITHOUT_DEVICE = "Check the GPU's driver. With no GPU, install SGLang's build for CPUs and set SGLANG_USE_CPU_ENGINE=1."


def device() -> str | None:
    """Return the kind of device on which SGLang would run the rest of a model, if any."""
    utils = private("utils")
    kinds = {"cpu": utils.is_cpu, "cuda": utils.is_cuda, "rocm": utils.is_hip}
    return next((kind for kind, is_used in kinds.items() if is_used()), None)


def attach() -> None:
    """Load the plugin into SGLang. Raise PluginError if a name or a hook is missing."""
    private.check()
    private("load_plugins")()
    hooks.require_applied()


def prompt_logprobs(model: Path, prompt: list[int]) -> list[float]:
    """Start SGLang on a tiny model, and return the logprob of each token of the prompt after its first."""
    # Otherwise its ranks meet at a port that listens on every interface.
    os.environ.update(SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=f"file://{model}/ranks", SGLANG_HOST_IP="127.0.0.1")
    from sglang import Engine

    engine = Engine(
        model_path=str(model),
        skip_tokenizer_init=True,
        log_level="info",  # at which the plugin says that it has taken over
        context_length=256,
        max_running_requests=2,
        max_total_tokens=512,
        **GRAPHS_OFF,
    )
    try:
        sampling = {"max_new_tokens": 2, "temperature": 0, "ignore_eos": True}
        reply = engine.generate(input_ids=prompt, sampling_params=sampling, return_logprob=True, logprob_start_len=0)
    finally:
        engine.shutdown()
    return [logprob for logprob, *_ in reply["meta_info"]["input_token_logprobs"][1:]]
