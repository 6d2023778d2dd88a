"""The names of devices."""

import re

from moe_plugin.cuda import gpu


def open_device(argument: str, name: object) -> gpu.Gpu | None:
    """None for the CPU."""
    if re.fullmatch(r"vulkan(:\d+)?", str(name)):
        raise ValueError(f"{argument}: this release has no back end for {name}; use cpu or cuda")
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d+))?", str(name))):
        raise ValueError(f"{argument}: expected cpu, cuda or cuda:N, got {name!r}")
    return None if match[0] == "cpu" else gpu.open_gpu(int(match[1]) if match[1] else None)
