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
    """The physical cores that a process may use, with its CPU quota and their NUMA nodes."""

    cores: tuple[tuple[int, ...], ...]  # the allowed CPUs of each physical core, one NUMA node after another
    quota: float = math.inf  # CPUs' worth of time that the cgroup allows
    nodes: tuple[int, ...] = ()  # the node whose memory each core should use; empty where there is only one

    @property
    def threads(self) -> int:
        """The number of threads to run: one for each core, within the quota."""
        # Rounded down: a pool that overruns its quota is frozen whole for the rest of the period.
        return max(1, int(min(len(self.cores), self.quota, MAX_THREADS)))

    @property
    def threads_beside_a_busy_one(self) -> int:
        """The number to run while another thread is always busy.

        That is one fewer, unless a hyperthread or the quota has room for the busy thread.
        """
        return max(1, int(min(self.threads, sum(map(len, self.cores)) - 1, self.quota - 1)))

    @property
    def threads_beside_a_busy_core(self) -> int:
        """The number that leaves the busy thread a whole core. Two are kept even so, since one is half as fast."""
        return min(self.threads_beside_a_busy_one, max(len(self.cores) - 1, 2))

    @property
    def by_node(self) -> dict[int | None, int]:
        """How many cores use each NUMA node's memory, in their order."""
        return dict(Counter[int | None](self.nodes)) or {None: len(self.cores)}

    def share(self, index: int, count: int) -> "Cores":
        """Return the part for process `index` of `count`. It has at least one core."""
        start = len(self.cores) * index // count
        end = len(self.cores) * (index + 1) // count
        part = slice(start, max(end, start + 1))
        return Cores(self.cores[part], self.quota / count, self.nodes[part])


def detect(allowed_cpus: Iterable[int], root: Path = Path("/")) -> Cores:
    """Return the cores that these CPUs belong to, as the files under `root` describe them."""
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
    """Return the CPUs' worth of time that a control group allows, in either version of the hierarchy."""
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
    """Return this process's cores. It reads the mask at each call, since that may have been narrowed."""
    return _detect_once(frozenset(allowed_cpus()))


def worker_cores(index: int, count: int) -> Cores:
    """Return one worker's part of the host's cores, or all that its launcher has already bound it to."""
    is_bound = allowed_cpus() < os.sched_getaffinity(os.getppid())
    cores = detect(allowed_cpus())
    return cores.share(0, 1) if is_bound else cores.share(index, count)


def default_threads() -> int:
    return process_cores().threads
