"""Which NUMA node's memory each CPU should use."""

import re
from pathlib import Path

from moe_plugin.host import cgroups


def memory_node_of_cpus(root: Path) -> dict[int, int]:
    """Return each CPU's node: its own, or else the nearest whose memory this process may use.

    The result is empty if there is nothing to choose between.
    """
    folder = root / "sys/devices/system/node"
    online = numbers(cgroups.read(folder / "online"))
    usable = set(numbers(cgroups.read(folder / "has_memory")) or online)
    # The cgroup's cpuset, and then `numactl --membind`.
    for pattern, text in (
        (r"Mems_allowed_list:\s*(\S+)", cgroups.read(root / "proc/self/status")),
        (r" bind(?:=\S+?)?:(\S+)", _first_line(root / "proc/self/numa_maps")),
    ):
        match = re.search(pattern, text)
        if match:
            usable &= set(numbers(match[1]))
    if len(online) < 2 or not usable:
        return {}
    node_of: dict[int, int] = {}
    for node in online:
        distances = dict(zip(online, map(int, cgroups.read(folder / f"node{node}/distance").split()), strict=False))
        nearest = node if node in usable else min(sorted(usable), key=lambda other: distances.get(other, 255))
        node_of |= dict.fromkeys(numbers(cgroups.read(folder / f"node{node}/cpulist")), nearest)
    return node_of


def numbers(ranges: str) -> list[int]:
    """Return the numbers in a list such as 0-3,8."""
    pairs = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return [number for first, last in pairs for number in range(int(first), int(last or first) + 1)]


def _first_line(path: Path) -> str:
    """Return a file's first line, and read little more. For numa_maps, the kernel walks every page that it lists."""
    try:
        with path.open("rb", buffering=64) as lines:
            return lines.readline().decode(errors="replace")
    except OSError:
        return ""
