"""The doorbell, its failures, and memory, as the emulated runtime sees them."""

import ctypes
import mmap
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moe_plugin.backends.cuda import workspace
from moe_plugin.backends.native import runtime as pool
from moe_plugin.host import cores
from moe_plugin.util.errors import OutOfMemoryError, PluginError
from support.devices.sanitizers import SANITIZING
from support.oracle import TOLERANCE, random_layer, relative_error, same_bits
from support.processes import threads_named, workers
from support.splits import Graph, intercept, padded_batch, split


@pytest.fixture(scope="module")
def layer():
    return random_layer("int4", 6, 96, 64)


@pytest.mark.parametrize("held", [None, [1, 4], []])
@pytest.mark.parametrize("tokens", [1, 40, 201])
def test_a_call_neither_waits_nor_allocates(layer, held, tokens, gpu, emulator, doorbell):
    experts, batch = split(layer, held), padded_batch(layer, tokens)
    expected, before = experts(*batch), (emulator.synchronizations, emulator.allocations, emulator.copied_bytes)
    with gpu.asynchronous():
        emulator.is_paused = True
        outputs = [experts(*batch) for _ in range(3)]
    assert (emulator.synchronizations, emulator.allocations, emulator.copied_bytes) == before
    assert all(same_bits(out, expected) for out in outputs)


def test_a_layer_costs_one_round_trip_at_most(layer, emulator, doorbell):
    x, ids, weights = layer.batch(3)
    for held, trips in ((None, 0), (range(1, 6), 1)):
        experts = split(layer, held)
        before = emulator.waits_for_memory, emulator.host_functions
        experts(x, ids.clamp(min=1), weights)
        made = emulator.waits_for_memory - before[0], emulator.host_functions - before[1]
        assert made == ((trips, 0) if doorbell == "memory operations" else (0, 2 * trips))


def test_a_few_tokens_with_no_route_for_the_cpu_do_not_call_it(gpu, emulator):
    layer, calls = random_layer("int4", 3, 1056, 32), []  # so that each token takes several blocks
    experts, (x, ids, weights) = split(layer, [0, 1]), layer.batch(3, top_k=1)
    intercept(experts._layer, lambda: calls.append(None))
    graph = Graph(gpu, experts, (x, ids, weights))
    for own in ([0, 1, 0], [0, 1, 2], [1, -1, 0], [2, 0, 0], [2, 2, 2], [0, 0, 0]):
        before = len(calls)
        assert layer.error(graph, x, torch.tensor(own)[:, None], weights) <= TOLERANCE["fast"]
        assert len(calls) - before == (2 in own)


@pytest.mark.parametrize("tokens", [1, 16])
def test_a_gate_in_a_format_of_its_own_is_encoded_with_the_sending(tokens, gpu):
    layer = random_layer(("fp8", "int4", "int4"), 4, 64, 64)
    assert layer.error(split(layer, [0, 1]), *layer.batch(tokens, top_k=3)) <= TOLERANCE["fast"]


def test_the_gpu_works_while_the_cpu_does(layer, emulator, doorbell):
    experts, batch, seen = split(layer, [1, 4]), layer.batch(3), []
    expected, start = experts(*batch), emulator.kernels

    def wait_for_the_gpus_share():
        while emulator.kernels < start + 3:  # send and encode, gate and up, down
            time.sleep(0.001)
        seen.append(emulator.kernels - start)

    intercept(experts._layer, wait_for_the_gpus_share)
    assert same_bits(experts(*batch), expected) and seen == [3]


def test_replays_need_neither_python_nor_anything_of_the_call_that_was_captured(layer, gpu, emulator, doorbell):
    experts = split(layer, [1, 4])
    graph = Graph(gpu, experts, layer.batch(5))
    for seed in (1, 2, 3):
        split(layer, [seed])(*layer.batch(9))  # reuses whatever that call has freed
        batch = padded_batch(layer, 5, seed=seed)
        assert same_bits(graph(*batch), experts(*batch))
    with gpu.asynchronous():
        emulator.is_paused = True
        graph.replay()
        emulator.is_paused = False
        assert ctypes.PyDLL(gpu._cuda._name).emulated_synchronize() == 0  # which holds the GIL throughout


def error_of_two_layers_in_a_graph(layer, gpu, tokens):
    """The CPU is slow, so a wait that ends too soon finds the other layer's share."""
    pair = [split(layer, [1, 4]), split(layer, [])]
    batches = [layer.batch(tokens, top_k=4, seed=seed) for seed in (1, 2)]
    outputs = []
    for experts in pair:
        intercept(experts._layer, lambda: time.sleep(0.02))
    replay = gpu.capture(lambda: outputs.extend(experts(*batch) for experts, batch in zip(pair, batches, strict=True)))
    replay()
    replay()
    return max(relative_error(out, layer.expected(*batch)) for out, batch in zip(outputs, batches, strict=True))


@pytest.mark.parametrize("tokens", [1, 16, 17])
def test_the_hand_off_is_right_where_waits_are_evaluated_early(layer, tokens, gpu, emulator):
    emulator.evaluates_waits_early = True
    assert error_of_two_layers_in_a_graph(layer, gpu, tokens) <= TOLERANCE["fast"]


def test_a_driver_that_cannot_capture_memory_operations_gets_host_functions(layer, gpu, emulator, log):
    workspace._warn_of_host_functions.cache_clear()
    emulator.cannot_capture_memory_operations = True
    experts, batch = split(layer, [1]), layer.batch(3)
    assert layer.error(Graph(gpu, experts, batch), *batch) <= TOLERANCE["fast"]
    assert log.text.count("through host functions") == 1


def assert_failed(experts, graph, batch, message):
    """Tokens that needed the CPU are NaN, later replays end too, and Python is told."""
    needs_cpu = (batch[1] != 1).any(dim=1)
    for out in (graph(*batch), graph(*batch)):
        assert out[needs_cpu].isnan().all() and out[~needs_cpu].isfinite().all() and not needs_cpu.all()
    for step in (experts._layer.backend.before_step, lambda: experts(*batch)):
        with pytest.raises(PluginError, match=f"CPU's share of a layer failed.*{message}.*Restart"):
            step()


def test_an_error_on_the_cpu_reaches_python(layer, gpu, emulator, doorbell):
    experts, batch = split(layer, [1]), layer.batch(12, top_k=1)
    graph = Graph(gpu, experts, batch)
    experts._layer.host._api.moe_destroy_layer(experts._layer.host.native.handle)
    assert_failed(experts, graph, batch, "have been freed")


def test_the_watchdog_turns_a_stuck_cpu_into_an_error(layer, gpu, emulator, doorbell, monkeypatch):
    split(layer, [1])  # whose start-up check is given the usual time
    monkeypatch.setattr(workspace, "PATIENCE_SECONDS", 0.5)
    experts, batch = split(layer, [1]), layer.batch(12, top_k=1)
    experts._layer.host.native.forward = ctypes.cast(ctypes.CDLL(None).pause, ctypes.c_void_p).value
    assert_failed(experts, Graph(gpu, experts, batch), batch, "no answer in")


@pytest.mark.parametrize("memory", ["our own", "the driver's"])
def test_a_stuck_cpu_that_wakes_later_cannot_undo_the_nan(memory, layer, gpu, emulator, monkeypatch):
    split(layer, [1])
    monkeypatch.setattr(workspace, "PATIENCE_SECONDS", 0.3)
    emulator.refuses_registering = memory == "the driver's"
    experts, batch, may_wake = split(layer, [1]), layer.batch(12, top_k=1), threading.Event()
    intercept(experts._layer, may_wake.wait)
    graph = Graph(gpu, experts, batch)
    assert graph(*batch).isnan().any()
    may_wake.set()
    while not experts._layer.usage().cpu_nanoseconds:  # until it has written its whole share
        time.sleep(0.001)
    assert_failed(experts, graph, batch, "no answer in")


def host_threads():
    return set(threads_named("moe-doorbell"))


def is_asleep(task):
    return (task / "stat").read_text().split()[2] == "S"


def naps(task):
    return int((task / "status").read_text().split("\nvoluntary_ctxt_switches:")[1].split()[0])


@pytest.mark.parametrize(("asked", "threads"), [(None, 2), (3, 3)])
def test_the_thread_that_waits_for_the_gpu_is_left_a_core(asked, threads, layer, gpu, pretend_cores):
    pretend_cores(cores.Cores(((2010,), (2011,), (2012,))))
    experts = split(layer, [1], threads=asked)
    assert experts._layer.host.config.options.thread_count == threads
    batch = layer.batch(3)
    assert torch.equal(experts(*batch), split(layer, [1], threads=1)(*batch))


def test_with_hyperthreads_it_has_a_whole_core_while_decoding(layer, gpu, pretend_cores):
    pretend_cores(cores.Cores(tuple((cpu, cpu + 4) for cpu in range(2020, 2024))))
    experts = split(layer, [1])
    options = experts._layer.host.config.options
    assert (options.thread_count, options.idle_while_decoding) == (4, 1)
    for batch in (layer.batch(3), layer.batch(40), layer.batch(3)):
        assert torch.equal(experts(*batch), split(layer, [1], threads=1)(*batch))


@pytest.mark.skipif(bool(SANITIZING), reason="a sanitizer's locks put threads to sleep")
def test_the_worker_that_only_prompts_use_sleeps_while_decoding(layer, emulator, monkeypatch, pretend_cores):
    pretend_cores(cores.Cores(tuple((cpu, cpu + 3) for cpu in range(2030, 2033))))
    monkeypatch.setattr(pool, "AWAKE_MICROSECONDS", 2_000_000_000)  # which outlasts the test's timeout
    experts = split(layer, [])
    while sum(not is_asleep(task) for task in workers()) < 2:
        experts(*layer.batch(40))
    experts(*layer.batch(3))
    while sum(not is_asleep(task) for task in workers()) > 1:  # the test's timeout ends this
        time.sleep(0.01)
    assert len(workers()) == 2


def test_the_host_thread_does_not_inherit_a_binding_to_one_cpu(gpu, emulator):
    def bound_thread():
        os.sched_setaffinity(0, [min(allowed)])
        return workspace.Workspace(gpu, workspace.Sizes(2, 32, 32, 1024, hand_off_tokens=1), "auto")

    allowed = os.sched_getaffinity(0)
    others = host_threads()
    with ThreadPoolExecutor(1) as executor:
        created = executor.submit(bound_thread).result()
    (thread,) = host_threads() - others
    assert created.handle and os.sched_getaffinity(int(thread.name)) == allowed


@pytest.mark.skipif(bool(SANITIZING), reason="a sanitizer's locks put threads to sleep")
@pytest.mark.parametrize(
    ("case", "machine"),
    [
        ("beside a GPU", cores.Cores(((2000,), (2001,)))),
        ("crowded", cores.Cores(((2002,),))),
        ("with no quota to spare", cores.Cores(((2003,), (2004,), (2005,)), quota=2)),
        ("on the CPU alone", cores.Cores(((2006,), (2007,)))),
    ],
)
def test_workers_stay_awake_between_layers_only_beside_a_gpu(
    case, machine, layer, emulator, monkeypatch, pretend_cores
):
    pretend_cores(machine)
    monkeypatch.setattr(pool, "AWAKE_MICROSECONDS", 1)
    brief, batch = split(layer, [1], threads=2), layer.batch(3)
    monkeypatch.setattr(pool, "AWAKE_MICROSECONDS", 2_000_000_000)  # which outlasts the test's timeout
    experts = layer.experts(threads=2) if case == "on the CPU alone" else split(layer, [1], threads=2)
    experts(*batch)
    if case == "beside a GPU":
        while all(map(is_asleep, workers())):
            experts(*batch)
        for _ in range(3):  # it may have been woken only after the job, and pinning it counts as a nap
            experts(*batch), time.sleep(0.01)
        before = sum(map(naps, workers()))
        for _ in range(20):
            experts(*batch), time.sleep(0.002)
        assert sum(map(naps, workers())) - before < 5 and not all(map(is_asleep, workers()))
        brief(*batch)
    while not all(map(is_asleep, workers())):  # the test's timeout ends this
        time.sleep(0.01)
    assert workers()


def test_an_idle_host_thread_sleeps_and_a_replay_still_finds_it(layer, gpu, emulator):
    others, batch = host_threads(), layer.batch(3)
    graph = Graph(gpu, experts := split(layer, [1]), batch)
    (own,) = host_threads() - others
    while not is_asleep(own):  # the test's timeout ends this
        time.sleep(0.01)
    assert same_bits(graph(*batch), experts(*batch))


def test_a_row_of_padding_is_not_even_read(gpu, emulator):
    layer, pages = random_layer("int4", 2, mmap.PAGESIZE // 4, 32), mmap.mmap(-1, 2 * mmap.PAGESIZE)
    x = torch.frombuffer(pages, dtype=torch.float32).view(2, -1).normal_()
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(x[1].data_ptr()), mmap.PAGESIZE, 0) == 0
    assert split(layer, [1])(x, torch.tensor([[1, 0], [-1, -1]]), torch.ones(2, 2)).isfinite().all()


@pytest.mark.parametrize("held", [[], [1, 4], list(range(6))])
def test_each_expert_has_one_copy_and_only_the_cpus_are_pinned_at_their_exact_size(layer, held, emulator):
    start = emulator.device_bytes, emulator.pinned_bytes
    first = split(layer, held)  # which makes the workspace
    each, before = first.nbytes // 6, (emulator.device_bytes, emulator.pinned_bytes, emulator.copied_bytes)
    second = split(layer, held)
    tables, counters = 320, 8 * (6 + 2)
    assert 0 <= emulator.device_bytes - before[0] - len(held) * each <= tables
    assert 0 <= emulator.copied_bytes - before[2] - len(held) * each <= tables
    assert emulator.pinned_bytes - before[1] - counters == second._layer.host_bytes == (6 - len(held)) * each
    del first, second
    assert (emulator.device_bytes, emulator.pinned_bytes) == start


def test_refused_pinning_is_slower_but_works(layer, gpu, emulator, log):
    emulator.refuses_registering = True
    experts, batch = split(layer, [1], break_even_routes=1), layer.batch(40)
    assert layer.error(experts, *batch) <= TOLERANCE["fast"] >= layer.error(Graph(gpu, experts, batch), *batch)
    assert log.text.count("would not pin") == 1 and "ulimit" not in log.text


def test_with_no_pinned_memory_at_all_only_the_gpu_can_run(layer, emulator):
    emulator.refuses_registering = emulator.refuses_host_allocating = True
    with pytest.raises(PluginError, match="pinned memory; free some RAM"):
        split(layer, [1])
    assert layer.error(split(layer, None), *layer.batch(3)) <= TOLERANCE["fast"]


def test_more_experts_than_fit(layer, emulator):
    first = split(layer, [1])
    emulator.capacity = emulator.device_bytes + first.nbytes // 2
    with pytest.raises(OutOfMemoryError, match=r"5 experts need .* list at most 3 in device_experts"):
        split(layer, range(5))
    with pytest.raises(PluginError, match=r"allocating .*out of memory. Put fewer experts"):
        split(random_layer("int4", 2, 64, 64), [1])
    assert layer.error(split(layer, [0, 2]), *layer.batch(3)) <= TOLERANCE["fast"]
