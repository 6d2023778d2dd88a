"""Made-up machines, as /proc and /sys would show them."""

import math
import os
import subprocess
import sys

import pytest

from moe_plugin.host import cores, memory

GIB = 2**30
V1 = "4:memory:/pod/box\n3:cpu,cpuacct:/pod/box\n2:cpuset:/\n0::/"
V2 = "0::/pod/box"


@pytest.fixture
def machine(tmp_path):
    def make(groups, files):
        files = {f"sys/{name}": text for name, text in files.items()}
        for name, text in {
            "proc/self/cgroup": groups,
            "proc/meminfo": f"MemAvailable: {100 << 20} kB",
            **files,
        }.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("groups", "files", "threads"),
    [
        (V2, {"pod/box/cpu.max": "765000 100000"}, 7),
        (V2, {"cpu.max": "765000 100000"}, 7),  # seen from inside a container
        (V2, {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        (V2, {"pod/box/cpu.max": "20000 100000"}, 1),
        (V2, {"pod/box/cpu.max": "max 100000"}, 96),
        (V1, {"cpu,cpuacct/pod/box/cpu.cfs_quota_us": 765000, "cpu,cpuacct/pod/box/cpu.cfs_period_us": 100000}, 7),
        (V1, {"cpu/cpu.cfs_quota_us": 765000, "cpu/cpu.cfs_period_us": 100000}, 7),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 96),
        ("", {}, 96),
    ],
)
def test_a_containers_quota_limits_the_threads(machine, groups, files, threads):
    root = machine(groups, {f"fs/cgroup/{name}": text for name, text in files.items()})
    assert cores.detect(range(96), root).threads == threads


def test_one_thread_for_each_physical_core_in_the_mask(machine):
    siblings = {
        f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)
    }
    found = cores.detect([0, 1, 4, 7], machine(V2, siblings))
    assert found.cores == ((0, 4), (1,), (7,)) and found.threads == 3


def test_the_cores_of_an_l3_cache_come_together(machine):
    """Their numbers alternate, and the L3 is not the cache that the system lists last."""
    files = {}
    for cpu in range(6):
        folder = f"devices/system/cpu/cpu{cpu}/cache"
        files |= {f"{folder}/index2/level": 3, f"{folder}/index2/shared_cpu_list": ["0,2,4", "1,3,5"][cpu % 2]}
        files |= {f"{folder}/index3/level": 4, f"{folder}/index3/shared_cpu_list": "0-5"}
    found = cores.detect(range(1, 6), machine(V2, files))
    assert found.cores == ((2,), (4,), (1,), (3,), (5,)) and found.caches == (0, 0, 1, 1, 1)
    assert found.share(1, 2).caches == (1, 1, 1)


@pytest.mark.parametrize(
    ("workers", "pipeline", "first_cores", "threads", "beside_cuda"),
    [
        (2, (2, 2), [0, 16], 16, 15),  # tensor parallelism alone
        (2, (2, 1), [0, 0], 31, 29),
        (4, (4, 2), [0, 16, 0, 16], 15, 13),  # two stages of two ranks
        (4, (2, 1), [0, 0, 16, 16], 15, 13),  # two replicas of two stages
        (2, (2, 4), [0, 16], 16, 15),  # half of a stage, whose other half is on another host
        (3, (3, 2), [0, 10, 21], 10, 9),  # a stage and a half
        (32, (32, 1), list(range(32)), 1, 1),  # with a core each, sharing gains nothing
    ],
)
def test_a_pipelines_stages_share_their_cores(workers, pipeline, first_cores, threads, beside_cuda):
    host = cores.Cores(tuple((cpu,) for cpu in range(32)))
    parts = [cores.part_of_worker(host, index, workers, cores.Pipeline(*pipeline)) for index in range(workers)]
    assert [part.cores[0][0] for part in parts] == first_cores
    assert (parts[0].threads, parts[0].threads_beside_a_busy_one) == (threads, beside_cuda)


def test_ranks_divide_the_cores_and_the_quota():
    host = cores.Cores(tuple((cpu,) for cpu in range(7)))
    assert [cpu for rank in range(3) for cpu in host.share(rank, 3).cores] == list(host.cores)
    assert {host.share(rank, 9).threads for rank in range(9)} == {1}
    assert cores.Cores(host.cores, quota=4.5).share(1, 2).threads == 2


@pytest.mark.parametrize(
    ("groups", "files", "available"),
    [
        (V2, {"pod/box/memory.max": "max", "pod/box/memory.current": GIB}, 100),
        (
            V2,
            {"pod/memory.max": 8 * GIB, "pod/memory.current": 7 * GIB, "pod/memory.stat": f"inactive_file {2 * GIB}"},
            3,
        ),
        (V2, {"pod/box/memory.max": 9 * GIB, "pod/box/memory.high": 8 * GIB, "pod/box/memory.current": GIB}, 7),
        (V1, {"memory/memory.limit_in_bytes": 8 * GIB, "memory/memory.usage_in_bytes": 3 * GIB}, 5),
        (V1, {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/memory.usage_in_bytes": GIB}, 100),
    ],
)
def test_a_containers_limit_bounds_the_memory(machine, groups, files, available):
    assert (
        memory.available_bytes(machine(groups, {f"fs/cgroup/{name}": text for name, text in files.items()}))
        == available * GIB
    )


@pytest.mark.parametrize(
    ("cpus", "quota", "threads"),
    [
        ([(0,), (1,), (2,), (3,)], math.inf, 3),
        ([(0, 4), (1,), (2,), (3,)], math.inf, 4),
        ([(0, 4), (1, 5), (2, 6), (3, 7)], 4, 3),
        ([(0, 4), (1, 5), (2, 6), (3, 7)], 5, 4),
        ([(0,), (1,), (2,), (3,)], 2.5, 1),
        ([(0,)], math.inf, 1),
    ],
)
def test_a_busy_thread_is_left_a_cpu_and_its_quota(cpus, quota, threads):
    assert cores.Cores(tuple(cpus), quota).threads_beside_a_busy_one == threads


@pytest.mark.parametrize(
    ("cpus", "quota", "threads"),
    [
        ([(0, 4), (1, 5), (2, 6), (3, 7)], math.inf, 3),
        ([(0,), (1,), (2,), (3,)], math.inf, 3),
        ([(0, 4), (1, 5), (2, 6), (3, 7)], 3, 2),
        ([(0, 2), (1, 3)], math.inf, 2),
        ([(0,), (1,)], math.inf, 1),
    ],
)
def test_while_decoding_a_busy_thread_is_left_a_whole_core(cpus, quota, threads):
    assert cores.Cores(tuple(cpus), quota).threads_beside_a_busy_core == threads


def test_what_zfs_would_give_back_is_available_but_not_beyond_a_containers_limit(machine):
    root = machine(V2, {})
    statistics = root / "proc/spl/kstat/zfs/arcstats"
    statistics.parent.mkdir(parents=True)
    statistics.write_text(f"9 1 0x01 147 39984 1 2\nname type data\nc_min 4 {2 * GIB}\nsize 4 {50 * GIB}\n")
    assert memory.available_bytes(root) == 148 * GIB
    machine(V2, {"fs/cgroup/memory.max": 120 * GIB, "fs/cgroup/memory.current": 0})
    assert memory.available_bytes(root) == 120 * GIB


def test_the_user_can_vouch_for_more_ram(machine, monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_EXTRA_RAM", "8GiB")
    assert memory.available_bytes(machine(V2, {})) == 108 * GIB
    monkeypatch.setenv("MOE_PLUGIN_EXTRA_RAM", "8")
    with pytest.raises(ValueError, match="MOE_PLUGIN_EXTRA_RAM '8': expected a size with its unit"):
        memory.available_bytes(machine(V2, {}))


@pytest.mark.parametrize("variable", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads"}])
def test_an_openmp_binding_hides_no_cpu_from_the_process_or_its_workers(variable):
    program = """
import os, subprocess, sys, torch
from moe_plugin.host import cores
print(len(os.sched_getaffinity(0)), len(cores.allowed_cpus()), end=" ", flush=True)
subprocess.run([sys.executable, "-c", "import os; print(len(os.sched_getaffinity(0)))"])
"""
    environment = os.environ | variable | {"OMP_NUM_THREADS": "1"}
    printed = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True).stdout
    assert printed.split() == ["1", *[str(len(os.sched_getaffinity(0)))] * 2]
