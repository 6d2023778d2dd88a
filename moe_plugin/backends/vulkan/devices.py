"""Finds the machine's Vulkan devices, and chooses one."""

import ctypes
import functools
from dataclasses import dataclass

from moe_plugin.backends.vulkan.native import Handle, runtime
from moe_plugin.util.errors import PluginError

LOADER = "libvulkan.so.1"

# By VkPhysicalDeviceType, the most wanted first.
_KINDS = {2: "discrete", 1: "integrated", 3: "virtual", 0: "other", 4: "software"}


@dataclass(frozen=True)
class PhysicalDevice:
    """A device as the loader lists it, before it is opened."""

    index: int
    name: str
    kind: str
    lacks: str | None  # the first thing that the back end needs and it does not have

    def __str__(self) -> str:
        return f"vulkan:{self.index} ({self.name}, {self.kind})"


def require_loader() -> None:
    try:
        ctypes.CDLL(LOADER)
    except OSError as error:
        raise PluginError(
            f"no Vulkan loader ({error}). Install it (apt-get install libvulkan1, or dnf install vulkan-loader), "
            "or use another device."
        ) from None


@functools.cache
def instance() -> Handle:
    """Return this process's Vulkan instance."""
    require_loader()
    return Handle("instance", LOADER.encode())


def find() -> list[PhysicalDevice]:
    """Return the devices in the loader's order, as vulkaninfo does."""
    handle = instance()
    count = ctypes.c_int32()
    runtime().moe_vulkan_count_devices(handle, count)
    found = []
    for index in range(count.value):
        raw = runtime().PhysicalDevice()
        runtime().moe_vulkan_describe(handle, index, raw)
        name = raw.name.decode(errors="replace")
        lacks = raw.lacks.decode() if raw.lacks else None
        found.append(PhysicalDevice(index, name, _KINDS.get(raw.type, "other"), lacks))
    return found


def choose(index: int | None) -> PhysicalDevice:
    """Return the device with that index, or else the best one. Raise PluginError if it cannot be used."""
    found = find()
    if not found:
        raise PluginError(
            "no Vulkan device. Install the GPU's Vulkan driver (mesa-vulkan-drivers for AMD and Intel), let this user "
            "or container open /dev/dri, and check with `vulkaninfo --summary`."
        )
    choices = [physical for physical in found if physical.kind != "software"] or found
    named = ", ".join(map(str, choices))
    if index is None:
        chosen = min(choices, key=lambda physical: (bool(physical.lacks), list(_KINDS.values()).index(physical.kind)))
    elif index >= len(found):
        raise PluginError(f"no Vulkan device vulkan:{index}. Choose from {named}.")
    else:
        chosen = found[index]
    if chosen not in choices:
        raise PluginError(f"{chosen} runs on the CPU, and is used only where there is no GPU. Choose from {named}.")
    if chosen.lacks:
        raise PluginError(f"{chosen} lacks {chosen.lacks}. Update its driver, or use another device.")
    return chosen
