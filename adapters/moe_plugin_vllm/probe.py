"""What `moe-plugin doctor` asks of vLLM, in a process of its own."""

from moe_plugin_vllm import seam
from moe_plugin_vllm.names import private

WITHOUT_DEVICE = "Check the GPU's driver. With no GPU, install vLLM's build for CPUs."


def device() -> str | None:
    """The kind on which it would run the rest of a model."""
    platform = private("current_platform")
    kinds = {"cuda": platform.is_cuda, "rocm": platform.is_rocm, "cpu": platform.is_cpu}
    return next((kind for kind, is_used in kinds.items() if is_used()), None)


def attach() -> None:
    seam.install()
    private.check()
