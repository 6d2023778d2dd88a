"""Made-up machines, as /proc and /sys would show them."""

import math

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
