"""The parts, in order."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    name: str
    title: str
    share: float  # of the time, in seconds of the default. What a part leaves is divided among the later ones.

    @property
    def module(self) -> str:
        return f"check_gpu.parts.{self.name.replace('-', '_')}"


# The tests come last, since they can use any time that is left, and lose the least by being cut short.
PARTS = (
    Part("build", "The machine, and every kernel compiled for it", 120),
    Part("start", "The checks that a server makes at start", 15),
    Part("waits", "Whether waits are evaluated early, and the hand-off behind long kernels", 15),
    Part("selftest", "Every format and activation against float64", 90),
    Part("hand-off", "The hand-off alone", 25),
    Part("layers", "A graph of hybrid layers, with gaps for attention", 35),
    Part("placement", "Experts that follow a change of topic, and stay after a prompt", 25),
    Part("kernels", "The GPU's kernels, beside its copy bandwidth and torch", 45),
    Part("dense", "Packed linear layers, beside torch in bf16", 25),
    Part("prefill", "The pipelined kernel, beside the plain one, the peak and vLLM's", 30),
    Part("streaming", "A long prompt's streamed experts, beside PCIe", 25),
    Part("page-tables", "The VRAM that pinning takes", 20),
    Part("cpu", "The CPU's kernels, from one thread to all", 35),
    Part("tests", "The tests marked cuda", 40),
)
