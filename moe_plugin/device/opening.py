"""The names of devices."""

import re

from moe_plugin.cuda import gpu as cuda
from moe_plugin.device.interface import Device
from moe_plugin.vulkan import gpu as vulkan


def open_device(argument: str, name: object) -> Device | None:
    """None for the CPU."""
    if not (match := re.fullmatch(r"cpu|(cuda|vulkan)(?::(\d+))?", str(name))):
        raise ValueError(f"{argument}: expected cpu, cuda, cuda:N, vulkan or vulkan:N, got {name!r}")
    if match[0] == "cpu":
        return None
    index = int(match[2]) if match[2] else None
    return cuda.open_gpu(index) if match[1] == "cuda" else vulkan.open_gpu(index)
