"""A vLLM platform plugin for machines with no GPU. It is not part of the installed moe-plugin."""

import os

KERNELS_VARIABLE = "VLLM_WITHOUT_GPU_KERNELS"


def platform_name() -> str | None:
    """The entry point. vLLM is half imported here, so the platform is named, not imported."""
    if os.environ.get(KERNELS_VARIABLE):
        return "vllm_without_gpu.cpu_platform.WheelOnCpuPlatform"
    return None
