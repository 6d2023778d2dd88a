"""Models that an engine cannot serve on an NVIDIA GPU, whoever runs their experts. It says so late, or obscurely."""

from collections.abc import Mapping
from typing import Any

_MARLIN_GROUPS = (-1, 32, 64, 128)


def refused_on_cuda(
    engine: str, model_type: str, quantization: Mapping[str, Any], architecture: int | None = None
) -> str | None:
    """The cause and the remedy, if there is a problem. `architecture` is the GPU's, where that is known."""
    if (engine, model_type) == ("vllm", "deepseek_v4") and architecture and architecture < 90:
        instead = "Use a GPU from sm_90 on, or try SGLang."
        return f"vLLM has no attention kernel for DeepSeek-V4 on sm_{architecture}. {instead}"
    if quantization.get("quant_method") != "gptq":
        return None
    # Both load GPTQ only through Marlin, and SGLang asks for that even where only the experts are quantized.
    instead = "Use an AWQ or compressed-tensors checkpoint of the model."
    if not quantization.get("sym", True):
        return f"on an NVIDIA GPU, neither engine loads asymmetric GPTQ. {instead}"
    if engine == "sglang" and (group := quantization.get("group_size")) not in _MARLIN_GROUPS:
        return f"on an NVIDIA GPU, SGLang does not load GPTQ in groups of {group}. {instead}"
    return None
