"""Layers that the device shares with the CPU, and how their work is submitted."""

import ctypes
import math
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moe_plugin.backends.native.runtime import AWAKE_MICROSECONDS
from moe_plugin.backends.vulkan import backend as gpu_module
from moe_plugin.backends.vulkan.native import runtime
from moe_plugin.host import cores
from moe_plugin.util.errors import PluginError
from support.devices.vulkan import DEVICE_LOST, OUT_OF_DEVICE_MEMORY, TIMEOUT
from support.oracle import TOLERANCE, random_layer, same_bits
from support.splits import Forward, padded_batch


@pytest.mark.parametrize("held", [[], [5], [0, 2, 3, 7]])
def test_both_shares_are_added_in_fp32(held, precision):
    layer = random_layer("int4", 8, bias=True)
    split, whole, on_cpu = (
        layer.experts(precision=precision, **options)
        for options in ({"device": "vulkan", "device_experts": held}, {"device": "vulkan"}, {})
    )
    assert split.kernel == on_cpu.kernel.replace("/", "/vulkan+", 1)
    for tokens in (1, 20):
        x, ids, weights = padded_batch(layer, tokens, top_k=4)
        x, is_held = x.bfloat16().float(), torch.isin(ids, torch.tensor(held, dtype=torch.long))
        expected = whole(x, ids.where(is_held, -1), weights) + on_cpu(x, ids.where(~is_held, -1), weights)
        assert same_bits(split(x.bfloat16(), ids, weights), expected.bfloat16())
        assert layer.error(split, x, ids, weights) <= TOLERANCE[precision]


def test_the_two_precisions_are_one():
    layer = random_layer("int4")
    fast, precise = (layer.experts(device="vulkan", precision=name)(*layer.batch(5)) for name in TOLERANCE)
    assert same_bits(fast, precise)


def test_a_call_is_one_submission_of_commands_that_were_recorded_once(loader):
    layer = random_layer("int4")
    experts, done = layer.experts(device="vulkan", device_experts=[0, 1]), []
    loader.calls.clear()
    loader.answers = dict.fromkeys(
        ("QueueSubmit", "WaitForFences"), lambda: done.append(experts._layer.usage().cpu_routes)
    )
    for tokens in (1, 2, 30, 31, 1):
        experts(*layer.batch(tokens, top_k=4))
    assert loader.calls.keys() == {"QueueSubmit", "WaitForFences"} and len(set(loader.calls["QueueSubmit"])) == 2
    assert done == [0, 2, 2, 6, 6, 66, 66, 128, 128, 130]  # the CPU's routes run between the two

    x, ids, weights = layer.batch(3)
    experts(x, torch.full_like(ids, 3), weights)
    assert len(done) == 10


@pytest.mark.parametrize("held", [None, [0, 1, 2, 4, 5]])
def test_several_passes_change_no_bit(held, loader, monkeypatch):
    layer = random_layer("int4", 8, 64, 96, bias=True)
    batch = padded_batch(layer, 16, top_k=4)
    expected = layer.experts(device="vulkan", device_experts=held)(*batch)
    gpu_module._opened.cache_clear()
    monkeypatch.setattr(gpu_module, "BUFFER_BYTES", 3000)  # six routes
    experts = layer.experts(device="vulkan", device_experts=held)
    loader.calls.clear()
    assert same_bits(experts(*batch), expected) and len(loader.calls["QueueSubmit"]) > 3
    assert layer.error(experts, *layer.batch(3, top_k=8)) <= TOLERANCE["fast"]  # a token that no pass can hold


def test_slices_for_numa_nodes_change_no_bit(pretend_cores):
    layer = random_layer("bf16", 2, 203, 77, bias=True)
    whole, batch = layer.experts(device="vulkan", threads=4), layer.batch(3)
    pretend_cores(cores.Cores(tuple((2000 + cpu,) for cpu in range(4)), nodes=(0, 0, 1, 2)))
    sliced = layer.experts(device="vulkan", threads=4)
    assert sliced.nbytes > whole.nbytes and same_bits(sliced(*batch), whole(*batch))


@pytest.mark.parametrize(
    ("engine_is_on_gpu", "machine", "microseconds"),
    [
        (True, cores.Cores(((2000,), (2001,))), AWAKE_MICROSECONDS),
        (True, cores.Cores(((2003,), (2004,), (2005,)), quota=2), 0),
        (False, cores.Cores(((2000,), (2001,))), 0),
    ],
    ids=["engine on a GPU", "no quota to spare", "engine on the CPU"],
)
def test_workers_are_told_to_stay_awake_beside_an_engine_on_a_gpu(
    engine_is_on_gpu, machine, microseconds, unchecked, pretend_cores, monkeypatch
):
    pretend_cores(machine)
    layer = random_layer("int4")
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: engine_is_on_gpu)
        experts = layer.experts(device="vulkan", device_experts=[1], threads=2)
    told = []
    on_cpu = Forward(lambda _, batch: told.append(runtime().Batch.from_address(batch).awake_microseconds))
    experts._layer.host.native.forward = ctypes.cast(on_cpu, ctypes.c_void_p).value
    experts(*layer.batch(1, top_k=4))
    assert told == [microseconds]


def test_routes_are_counted():
    experts = random_layer("int4").experts(device="vulkan", device_experts=[1])
    experts(torch.ones(2, 256), torch.tensor([[1, 3, -1], [1, 0, 4]]), torch.ones(2, 3))
    route_counts = experts._layer.route_counts()
    assert (route_counts.by_expert.tolist(), route_counts.resident, route_counts.inactive) == ([1, 2, 0, 1], 2, 2)


def test_threads_may_build_and_call_at_once():
    layer = random_layer("int4", 4, 64, 64)
    shared, batches = layer.experts(device="vulkan", device_experts=[1, 2]), [layer.batch(1 + n) for n in range(8)]
    expected = [shared(*batch) for batch in batches]

    def agrees(index):
        experts = shared if index % 2 else layer.experts(device="vulkan", device_experts=[1, 2])
        return all(same_bits(experts(*batches[index]), expected[index]) for _ in range(5))

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(agrees, range(8)))


def test_torch_compile_leaves_the_call_whole():
    layer = random_layer("int4")
    experts, batch = layer.experts(device="vulkan", device_experts=[0]), layer.batch(3)
    assert same_bits(torch.compile(lambda *a: experts(*a), fullgraph=True, backend="eager")(*batch), experts(*batch))


def test_a_forked_child_gets_an_error():
    layer = random_layer("int4")
    experts, batch = layer.experts(device="vulkan"), layer.batch(1)
    if (child := os.fork()) == 0:
        status = 1
        try:
            for attempt in (lambda: experts(*batch), lambda: layer.experts(device="vulkan")):
                with pytest.raises(PluginError, match=r"forked .* 'spawn'"):
                    attempt()
            experts = None
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0 and layer.error(experts, *batch) <= TOLERANCE["precise"]


@pytest.mark.parametrize(
    ("call", "result", "message"),
    [
        ("QueueSubmit", DEVICE_LOST, "the device was lost"),
        ("WaitForFences", DEVICE_LOST, "the device was lost"),
        ("WaitForFences", TIMEOUT, "did not answer in time"),
    ],
)
def test_lost_work_fails_that_call_and_every_later_one(call, result, message, loader):
    layer = random_layer("int4")
    experts, batch = layer.experts(device="vulkan", device_experts=[0, 1]), layer.batch(1, top_k=4)
    loader.answers[call] = lambda: result
    with pytest.raises(PluginError, match=f"{message}.* start the process again"):
        experts(*batch)
    loader.answers.clear()
    for attempt in (lambda: experts(*batch), lambda: layer.experts(device="vulkan")):
        with pytest.raises(PluginError, match=f"failed earlier: .*{message}"):
            attempt()
    assert {timeout for timeout, _ in loader.calls["WaitForFences"]} == {gpu_module.PATIENCE_SECONDS * 1e9}


def test_a_refused_submission_spoils_nothing(loader):
    layer = random_layer("int4")
    experts, (x, ids, weights) = layer.experts(device="vulkan"), layer.batch(1)
    loader.answers["QueueSubmit"] = lambda: OUT_OF_DEVICE_MEMORY
    with pytest.raises(PluginError, match="to submit work: out of device memory"):
        experts(x * math.nan, ids, weights)
    loader.answers.clear()
    assert layer.error(experts, x, ids, weights) <= TOLERANCE["precise"]
