"""How many threads are worth running, and where."""

import contextlib
import functools
import math
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from moe_plugin.host import cgroups, numa, openmp

MAX_THREADS = 1024


@dataclass(frozen=True)
class Cores:
    cores: tuple[tuple[int, ...], ...]  # the allowed CPUs of each physical core, one NUMA node after another
    quota: float = math.inf  # CPUs' worth of time that the cgroup allows
    nodes: tuple[int, ...] = ()  # the node whose memory each core should use; empty where there is only one

    @property
    def threads(self) -> int:
        # Rounded down: a pool that overruns its quota is frozen whole for the rest of the period.
        return max(1, int(min(len(self.cores), self.quota, MAX_THREADS)))

    @property
    def threads_beside_a_busy_one(self) -> int:
        """One fewer, unless a hyperthread or the quota has room for the busy thread."""
        return max(1, int(min(self.threads, sum(map(len, self.cores)) - 1, self.quota - 1)))

    @property
    def threads_beside_a_busy_core(self) -> int:
        """As many as leave the busy thread a whole core. Two are kept all the same, since one is half as fast."""
        return min(self.threads_beside_a_busy_one, max(len(self.cores) - 1, 2))

    @property
    def by_node(self) -> dict[int | None, int]:
        """How many cores use each NUMA node's memory, in their order."""
        return dict(Counter[int | None](self.nodes)) or {None: len(self.cores)}

    def share(self, index: int, count: int) -> "Cores":
        """The part that falls to one of `count` processes."""
        start, end = (len(self.cores) * bound // count for bound in (index, index + 1))
        part = slice(start, max(end, start + 1))
        return Cores(self.cores[part], self.quota / count, self.nodes[part])


def detect(allowed_cpus: Iterable[int], root: Path = Path("/")) -> Cores:
    cores: dict[str, list[int]] = {}
    for cpu in sorted(allowed_cpus):
        siblings = cgroups.read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or str(cpu), []).append(cpu)
    quota = min(map(_quota, cgroups.folders(root, "cpu")), default=math.inf)
    node_of = numa.memory_node_of_cpus(root)
    if not all(cpus[0] in node_of for cpus in cores.values()):
        return Cores(tuple(map(tuple, cores.values())), quota)
    ordered = sorted(map(tuple, cores.values()), key=lambda cpus: node_of[cpus[0]])
    return Cores(tuple(ordered), quota, tuple(node_of[cpus[0]] for cpus in ordered))


def _quota(group: Path) -> float:
    fields = cgroups.read(group / "cpu.max").split() or [
        cgroups.read(group / "cpu.cfs_quota_us"),
        cgroups.read(group / "cpu.cfs_period_us"),
    ]
    return int(fields[0]) / int(fields[1]) if all(field.isdigit() for field in fields) else math.inf


def allowed_cpus() -> set[int]:
    """Return the masks of all threads together, since an engine may bind each of its own to a single CPU."""
    openmp.release_thread()
    cpus = os.sched_getaffinity(0)
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # the thread has ended
            cpus |= os.sched_getaffinity(int(task.name))
    return cpus


_detect_once = functools.cache(detect)


def process_cores() -> Cores:
    """Follows the mask, which may have been narrowed since the last call."""
    return _detect_once(frozenset(allowed_cpus()))


def worker_cores(index: int, count: int) -> Cores:
    """The part that falls to one of a host's workers, unless its launcher has already bound it to some."""
    is_bound = allowed_cpus() < os.sched_getaffinity(os.getppid())
    return detect(allowed_cpus()).share(*((0, 1) if is_bound else (index, count)))


def default_threads() -> int:
    return process_cores().threads
