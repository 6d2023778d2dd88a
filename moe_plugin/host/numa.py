"""Which NUMA node's memory each CPU should use."""

import re
from pathlib import Path

from moe_plugin.host import system_files


def memory_node_of_cpus(root: Path) -> dict[int, int]:
    """Return each CPU's node: its own, or else the nearest whose memory this process may use.

    The result is empty if there is nothing to choose between.
    """
    folder = root / "sys/devices/system/node"
    online = system_files.read_numbers(folder / "online")
    usable = set(system_files.read_numbers(folder / "has_memory") or online)
    # The cgroup's cpuset, and then `numactl --membind`.
    for pattern, text in (
        (r"Mems_allowed_list:\s*(\S+)", system_files.read(root / "proc/self/status")),
        (r" bind(?:=\S+?)?:(\S+)", _first_line(root / "proc/self/numa_maps")),
    ):
        match = re.search(pattern, text)
        if match:
            usable &= set(system_files.numbers(match[1]))
    if len(online) < 2 or not usable:
        return {}
    node_of: dict[int, int] = {}
    for node in online:
        listed = system_files.read(folder / f"node{node}/distance").split()
        distances = dict(zip(online, map(int, listed), strict=False))
        nearest = node if node in usable else min(sorted(usable), key=lambda other: distances.get(other, 255))
        node_of |= dict.fromkeys(system_files.read_numbers(folder / f"node{node}/cpulist"), nearest)
    return node_of


def _first_line(path: Path) -> str:
    """Return a file's first line, and read little more. For numa_maps, the kernel walks every page that it lists."""
    try:
        with path.open("rb", buffering=64) as lines:
            return lines.readline().decode(errors="replace")
    except OSError:
        return ""
