"""Layers that are sliced over the nodes of made-up NUMA machines."""

import ctypes
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from moe_plugin.backends.base import Options
from moe_plugin.backends.native import runtime
from moe_plugin.host import cores
from support.oracle import TOLERANCE, random_layer, same_bits
from support.processes import workers


@pytest.fixture
def pretend(pretend_cores):
    """The first CPUs are real, if there are enough, and so is node 0. The system refuses the rest."""

    def use(*cores_by_node):
        nodes = tuple(node for node, count in enumerate(cores_by_node) for _ in range(count))
        cpus = [*sorted(os.sched_getaffinity(0)), *range(2000, 2000 + len(nodes))][: len(nodes)]
        pretend_cores(cores.Cores(tuple((cpu,) for cpu in cpus), nodes=nodes))
        return cpus

    return use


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


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_fewer_threads_than_cores_are_pinned_too(pretend_cores):
    """Each of two caches has a real core. Whichever the caller is on, the worker gets the other."""
    first, second, *_ = sorted(os.sched_getaffinity(0))
    pretend_cores(cores.Cores(((first,), (2000,), (second,), (2001,)), caches=(0, 0, 1, 1)))
    layer = random_layer("int4")
    layer.experts(threads=2)(*layer.batch(9))
    masks = {frozenset(os.sched_getaffinity(int(worker.name))) for worker in workers()}
    assert masks and masks <= {frozenset([first]), frozenset([second])}


def test_trying_fewer_threads_changes_no_bit(pretend):
    """The first contest begins after 0.13 s of decoding. Whoever wins it, both sides have run by the end."""
    layer = random_layer("q4_k", 4, 512, 768)
    batch = layer.batch(1)
    expected = layer.experts(threads=1)(*batch)
    pretend(7, 12)
    experts = layer.experts(threads=None)
    while experts._layer.usage().cpu_nanoseconds < 0.5e9:
        assert same_bits(experts(*batch), expected)
    assert 5 <= runtime.decoding_threads() <= 19


@pytest.mark.parametrize(("options", "tuned"), [({}, [9]), ({"threads": 9}, [])])
def test_a_number_of_threads_that_the_user_gives_is_kept(options, tuned, monkeypatch):
    calls = []
    monkeypatch.setattr(runtime, "on_cores", lambda _: SimpleNamespace(moe_tune_decoding=calls.append))
    runtime.for_layer(Options(cores=cores.Cores(tuple((cpu,) for cpu in range(9))), **options))
    assert calls == tuned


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
