"""How much RAM is left, so that too large a model gives an error rather than the OOM killer."""

from pathlib import Path

from moe_plugin.host import cgroups
from moe_plugin.util.errors import OutOfMemoryError, PluginError
from moe_plugin.util.log import format_bytes

# The limit, the usage, and the prefix of the reclaimable page cache's entries in memory.stat, in cgroups v2 and v1.
_CGROUP_FILES = [("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")]


def _table(path: Path) -> dict[str, int]:
    return {name.rstrip(":"): int(value) for name, value, *_ in map(str.split, cgroups.read(path).splitlines())}


def available_bytes(root: Path = Path("/")) -> int:
    meminfo = _table(root / "proc/meminfo")
    if "MemAvailable" not in meminfo:
        raise PluginError("cannot read /proc/meminfo: moe-plugin needs Linux, with /proc mounted")
    available = meminfo["MemAvailable"] * 1024
    for group in cgroups.folders(root, "memory"):
        for limit_file, usage_file, prefix in _CGROUP_FILES:
            limit, usage = cgroups.read(group / limit_file), cgroups.read(group / usage_file)
            if limit.isdigit() and usage.isdigit():
                stat = _table(group / "memory.stat")
                cache = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
                available = min(available, max(int(limit) - int(usage) + cache, 0))
    return available


def require_memory(needed: int, what: str, remedy: str = "use a smaller format") -> None:
    available = available_bytes()
    if needed > available:
        raise OutOfMemoryError(
            f"{what} need {format_bytes(needed)} of RAM, but {format_bytes(available)} is available. "
            f"Free memory, raise the container's limit, or {remedy}."
        )
