"""What `moe-plugin doctor` asks of SGLang, in a process of its own."""

from moe_plugin_sglang import seam
from moe_plugin_sglang.names import private

WITHOUT_DEVICE = "Check the GPU's driver. With no GPU, install SGLang's build for CPUs and set SGLANG_USE_CPU_ENGINE=1."


def device() -> str | None:
    """The kind on which it would run the rest of a model."""
    utils = private("utils")
    kinds = {"cpu": utils.is_cpu, "cuda": utils.is_cuda, "rocm": utils.is_hip}
    return next((kind for kind, is_used in kinds.items() if is_used()), None)


def attach() -> None:
    seam.install()
    private.check()
