"""Made-up NUMA machines: what is detected, and layers that are sliced over them."""

import ctypes
import os
import re
from pathlib import Path

import pytest

from moe_plugin.cpu import pool
from moe_plugin.machine import cores
from support.oracle import TOLERANCE, random_layer, same_bits
from support.processes import workers

NODES = "sys/devices/system/node"


@pytest.fixture
def detect(tmp_path):
    def run(cpus_by_node, allowed=range(8), **files):
        texts = {f"{NODES}/online": ",".join(map(str, cpus_by_node))} if cpus_by_node else {}
        for node, cpus in cpus_by_node.items():
            texts[f"{NODES}/node{node}/cpulist"] = cpus
            texts[f"{NODES}/node{node}/distance"] = " ".join(str(10 + (node ^ other)) for other in cpus_by_node)
        for name, text in files.items():
            texts[f"{NODES}/{name}" if name == "has_memory" else f"proc/self/{name}"] = text
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return cores.detect(allowed, tmp_path)

    return run


FOUR = {0: "0-1", 1: "2-3", 2: "4-5", 3: "6-7"}


@pytest.mark.parametrize(
    ("cpus_by_node", "changes", "nodes"),
    [
        ({}, {}, ""),
        ({0: "0-7"}, {}, ""),
        ({0: "0-3", 1: "4-6"}, {}, ""),  # a CPU on no node: nothing can be trusted
        (FOUR, {}, "00112233"),
        ({0: "0-2", 1: "", 2: "3-7"}, {}, "00022222"),  # memory with no CPUs
        (FOUR, {"has_memory": "1-2"}, "11112222"),
        (FOUR, {"status": "Mems_allowed:\t9\nMems_allowed_list:\t0,3"}, "00003333"),
        (FOUR, {"numa_maps": "5600 bind:2 file=/usr/bin/python\n5700 bind:0"}, "22222222"),
        (FOUR, {"numa_maps": "5600 interleave:0-1 file=/usr/bin/python"}, "00112233"),
        (FOUR, {"allowed": [2, 3, 7]}, "113"),
    ],
)
def test_each_core_gets_the_nearest_memory_that_it_may_use(detect, cpus_by_node, changes, nodes):
    assert "".join(map(str, detect(cpus_by_node, **changes).nodes)) == nodes


def test_ranks_get_whole_nodes_even_where_cpu_numbers_alternate(detect):
    host = detect({4 * node: f"{node},{node + 4}" for node in range(4)})
    assert [[cpus[0] for cpus in host.share(rank, 2).cores] for rank in range(2)] == [[0, 4, 1, 5], [2, 6, 3, 7]]
    assert [host.share(rank, 4).nodes for rank in range(4)] == [(0, 0), (4, 4), (8, 8), (12, 12)]


@pytest.fixture
def pretend(monkeypatch):
    """The first CPUs are real, if there are enough, and so is node 0. The system refuses the rest."""

    def use(*cores_by_node):
        nodes = tuple(node for node, count in enumerate(cores_by_node) for _ in range(count))
        cpus = [*sorted(os.sched_getaffinity(0)), *range(2000, 2000 + len(nodes))][: len(nodes)]
        monkeypatch.setattr(pool, "process_cores", lambda: cores.Cores(tuple((cpu,) for cpu in cpus), nodes=nodes))
        return cpus

    yield use
    monkeypatch.undo()
    pool.runtime()


@pytest.mark.parametrize(
    ("case", "width", "intermediate"), [("fp8", 640, 2560), ("q4_k", 512, 768), ("mxfp4", 352, 96), ("bf16", 203, 77)]
)
@pytest.mark.parametrize(("cores_by_node", "threads"), [((3, 1), 4), ((25,) * 8, 200), ((12,) * 8, 7)])
def test_slicing_keeps_one_copy_and_changes_no_bit(case, width, intermediate, cores_by_node, threads, pretend):
    layer = random_layer(case, 4, width, intermediate, bias=True)
    whole = layer.experts()
    batches = [layer.batch(1), layer.batch(70)]
    expected = [whole(*batch) for batch in batches]
    pretend(*cores_by_node)
    sliced = layer.experts(threads=threads)
    assert whole.nbytes < sliced.nbytes <= whole.nbytes + 4 * 3 * 64 * len(cores_by_node)  # each has the multipliers
    assert layer.error(sliced, *batches[1]) <= TOLERANCE["fast"]
    for batch, output in zip(batches, expected, strict=True):
        assert same_bits(sliced(*batch), output) and same_bits(whole(*batch), output)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
@pytest.mark.parametrize("threads", [2, 6])
def test_workers_are_kept_on_their_nodes_cpus(pretend, threads):
    cpus, layer = pretend(1, 1), random_layer("int4")
    layer.experts(threads=threads)(*layer.batch(9))
    masks = {frozenset(os.sched_getaffinity(int(worker.name))) for worker in workers()}
    assert masks and masks <= {frozenset([cpu]) for cpu in cpus} and (threads == 2 or len(masks) == 2)


def test_the_system_is_asked_to_place_each_slice(pretend):
    def preferring():
        maps = Path("/proc/self/numa_maps")
        return sum(map(int, re.findall(r" prefer:0 .*anon=(\d+)", maps.read_text()))) if maps.exists() else 0

    pretend(1, 3)
    before, experts = preferring(), random_layer("bf16", 4, 512, 512).experts(threads=4)
    if not mbind_is_allowed():
        assert preferring() == before
    else:
        assert (preferring() - before) * os.sysconf("SC_PAGE_SIZE") == pytest.approx(experts.nbytes / 4, rel=0.02)


def mbind_is_allowed():
    number = {"x86_64": 237, "aarch64": 235}[os.uname().machine]
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, (number, 0, 0, 0, 0, 0, 0))) == 0
