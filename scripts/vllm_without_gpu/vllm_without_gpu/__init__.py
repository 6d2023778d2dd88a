"""A vLLM platform plugin for machines with no GPU. It is not part of the installed moe-plugin."""

import os

KERNELS_VARIABLE = "NO_GPU_VLLM_KERNELS"


def platform_name() -> str | None:
    """The entry point. vLLM is half imported here, so the platform is named, not imported."""
    if os.environ.get(KERNELS_VARIABLE):
        return "vllm_without_gpu.cpu_platform.WheelOnCpuPlatform"
    return None


def allow_ungated_experts() -> None:
    """vLLM has no CPU kernel for them, and says so in the last check of a layer's config, before asking plugins."""
    if not platform_name():
        return
    from vllm.model_executor.layers.fused_moe import FusedMoEConfig

    stock_checks = FusedMoEConfig.__post_init__

    def checks(config: object) -> None:
        try:
            stock_checks(config)
        except NotImplementedError as error:
            if "is_act_and_mul" not in str(error):
                raise

    FusedMoEConfig.__post_init__ = checks
