"""How many threads are worth running, and where."""

import contextlib
import functools
import math
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from moe_plugin.host import cgroups, numa, openmp, system_files

MAX_THREADS = 1024


@dataclass(frozen=True)
class Cores:
    """The physical cores that a process may use, with its CPU quota and their NUMA nodes and L3 caches."""

    cores: tuple[tuple[int, ...], ...]  # the allowed CPUs of each physical core, in the order of nodes and then caches
    quota: float = math.inf  # CPUs' worth of time that the cgroup allows
    nodes: tuple[int, ...] = ()  # the node whose memory each core should use; empty where there is only one
    caches: tuple[int, ...] = ()  # a number for each core's L3 cache; it may be empty where there is only one
    stages: int = 1  # of a pipeline, which take turns on these cores

    @property
    def threads(self) -> int:
        """The number of threads to run: one for each core, within the quota.

        Each other stage is left a core, since an engine may spin while it waits for its turn.
        """
        # Rounded down: a pool that overruns its quota is frozen whole for the rest of the period.
        return max(1, int(min(len(self.cores), self.quota, MAX_THREADS)) - (self.stages - 1))

    @property
    def _busy_threads(self) -> int:
        """The threads that spin beside CUDA: each stage's engine, and each other stage's thread for the hand-off."""
        return 2 * self.stages - 1

    @property
    def threads_beside_a_busy_one(self) -> int:
        """The number to run while the engine's thread is always busy.

        That is one fewer, unless a hyperthread or the quota has room for the busy thread.
        """
        cpus = min(sum(map(len, self.cores)), self.quota)
        return max(1, int(min(self.threads, cpus - self._busy_threads)))

    @property
    def threads_beside_a_busy_core(self) -> int:
        """The number that leaves the busy thread a whole core. Two are kept even so, since one is half as fast."""
        return min(self.threads_beside_a_busy_one, max(len(self.cores) - self._busy_threads, 2))

    @property
    def by_node(self) -> dict[int | None, int]:
        """How many cores use each NUMA node's memory, in their order."""
        return dict(Counter[int | None](self.nodes)) or {None: len(self.cores)}

    def share(self, index: int, count: int) -> "Cores":
        """Return the part for process `index` of `count`. It has at least one core."""
        start = len(self.cores) * index // count
        end = len(self.cores) * (index + 1) // count
        part = slice(start, max(end, start + 1))
        return Cores(self.cores[part], self.quota / count, self.nodes[part], self.caches[part])


class Pipeline(NamedTuple):
    """How a replica's workers on one host form stages."""

    workers: int = 1  # of the replica, on this host
    workers_of_stage: int = 1  # on all hosts


def detect(allowed_cpus: Iterable[int], root: Path = Path("/")) -> Cores:
    """Return the cores that these CPUs belong to, as the files under `root` describe them."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(allowed_cpus):
        siblings = system_files.read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or str(cpu), []).append(cpu)
    quota = min(map(_quota, cgroups.folders(root, "cpu")), default=math.inf)
    node_of = numa.memory_node_of_cpus(root)
    if not all(cpus[0] in node_of for cpus in cores.values()):
        node_of = {}
    cache_of = {cpus[0]: _l3_cache(root, cpus[0]) for cpus in cores.values()}
    ordered = sorted(map(tuple, cores.values()), key=lambda cpus: (node_of.get(cpus[0], 0), cache_of[cpus[0]]))
    nodes = tuple(node_of[cpus[0]] for cpus in ordered) if node_of else ()
    return Cores(tuple(ordered), quota, nodes, tuple(cache_of[cpus[0]] for cpus in ordered))


def _l3_cache(root: Path, cpu: int) -> int:
    """Return the number of the first CPU that shares this one's L3 cache, or -1 if the system shows none."""
    for cache in (root / f"sys/devices/system/cpu/cpu{cpu}/cache").glob("index*"):
        if system_files.read(cache / "level") == "3":
            return min(system_files.read_numbers(cache / "shared_cpu_list"), default=-1)
    return -1


def _quota(group: Path) -> float:
    """Return the CPUs' worth of time that a control group allows, in either version of the hierarchy."""
    fields = system_files.read(group / "cpu.max").split() or [
        system_files.read(group / "cpu.cfs_quota_us"),
        system_files.read(group / "cpu.cfs_period_us"),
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


def worker_cores(index: int, count: int, pipeline: Pipeline) -> Cores:
    """Return one worker's part of the host's cores, or all that its launcher has already bound it to."""
    is_bound = allowed_cpus() < os.sched_getaffinity(os.getppid())
    cores = detect(allowed_cpus())
    return cores if is_bound else part_of_worker(cores, index, count, pipeline)


def part_of_worker(cores: Cores, index: int, count: int, pipeline: Pipeline) -> Cores:
    """Return the part for worker `index` of `count`, which are numbered by replica, then stage, then rank.

    A request is in one stage at a time. So a replica's stages share its cores, and each stage's ranks divide them.
    """
    alone = cores.share(index, count)
    stages, left_over = divmod(pipeline.workers, pipeline.workers_of_stage)
    if stages < 2 or left_over:
        return alone
    replica = index // pipeline.workers
    part = cores.share(replica * pipeline.workers_of_stage + index % pipeline.workers_of_stage, count // stages)
    shared = replace(part, stages=stages)
    return shared if shared.threads > alone.threads else alone


def default_threads() -> int:
    return process_cores().threads
