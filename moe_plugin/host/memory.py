"""How much RAM is left, so that too large a model gives an error rather than the OOM killer."""

import os
from pathlib import Path

from moe_plugin.host import cgroups, system_files
from moe_plugin.util.amounts import parse_size
from moe_plugin.util.errors import OutOfMemoryError, PluginError
from moe_plugin.util.log import format_bytes

# The limit, the usage, and the prefix of the reclaimable page cache's entries in memory.stat, in cgroups v2 and v1.
# Beyond memory.high, a process with no swap is throttled almost to a halt.
_CGROUP_FILES = [
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]
EXTRA_VARIABLE = "MOE_PLUGIN_EXTRA_RAM"


def _table(path: Path) -> dict[str, int]:
    """Return the numbers in a kernel file whose lines each start with a name and a number."""
    return {name.rstrip(":"): int(value) for name, value, *_ in map(str.split, system_files.read(path).splitlines())}


def _zfs_cache_bytes(root: Path) -> int:
    """Return what ZFS would give back on demand. It is no page cache, so MemAvailable leaves it out."""
    rows = map(str.split, system_files.read(root / "proc/spl/kstat/zfs/arcstats").splitlines())
    sizes = {row[0]: int(row[2]) for row in rows if row[0] in ("size", "c_min")}
    return max(sizes.get("size", 0) - sizes.get("c_min", 0), 0)


def available_bytes(root: Path = Path("/")) -> int:
    """Return the RAM that this process can still take, plus any that the user adds with MOE_PLUGIN_EXTRA_RAM."""
    meminfo = _table(root / "proc/meminfo")
    if "MemAvailable" not in meminfo:
        raise PluginError("cannot read /proc/meminfo: moe-plugin needs Linux, with /proc mounted")
    available = meminfo["MemAvailable"] * 1024 + _zfs_cache_bytes(root)
    for group in cgroups.folders(root, "memory"):
        for limit_file, usage_file, prefix in _CGROUP_FILES:
            limit = system_files.read(group / limit_file)
            usage = system_files.read(group / usage_file)
            if limit.isdigit() and usage.isdigit():
                stat = _table(group / "memory.stat")
                cache = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
                available = min(available, max(int(limit) - int(usage) + cache, 0))
    return available + parse_size(EXTRA_VARIABLE, os.environ.get(EXTRA_VARIABLE) or "0")


def require_memory(needed: int, what: str, remedy: str = "use a smaller format") -> None:
    """Raise OutOfMemoryError unless that many bytes of RAM are available. `what` is a plural noun."""
    available = available_bytes()
    if needed > available:
        raise OutOfMemoryError(
            f"{what} need {format_bytes(needed)} of RAM, but {format_bytes(available)} is available. "
            f"Free memory, raise the container's limit, or {remedy}. If the system will find more than it says, "
            f"set {EXTRA_VARIABLE} to the difference."
        )
