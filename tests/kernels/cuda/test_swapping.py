"""Experts that move while graphs replay, and the counts that move them."""

import contextlib
import math
import threading
import time

import numpy as np
import pytest
import torch

from moe_plugin.backends.cuda import workspace
from moe_plugin.backends.gpu.uploads import NO_SLOT, VACANT, SlotChange
from moe_plugin.serving.swapping.mover import Mover
from moe_plugin.serving.telemetry.monitor import Monitor
from support.devices.sanitizers import SANITIZING
from support.oracle import TOLERANCE, random_layer, relative_error
from support.serving.scraping import once
from support.splits import Graph, intercept, padded_batch, split
from support.swapping import adapting, restless_mover

STEPS = 25  # between two waits for the GPU


@pytest.fixture(scope="module")
def layers():
    """Of two sizes, which share one workspace."""
    return [random_layer(case, 6, 32, 32, bias=True, seed=seed) for seed, case in enumerate(("int4", "int8"))]


def wait_for_stream(gpu):
    """Copies go on meanwhile."""
    gpu.drain() if hasattr(gpu, "drain") else torch.cuda.current_stream().synchronize()


def worst_error_while_swapping(layers, gpu, monkeypatch, rounds):
    built = [adapting(layer, gpu, [0, 1]) for layer in layers]
    mover, steps, worst = restless_mover(built, monkeypatch), [], 0
    for step in range(STEPS):
        layer, own, outputs = layers[step % 2], built[step % 2], []
        batch = padded_batch(layer, 1 + step % 3, top_k=3, seed=step)
        inputs = [tensor.to(gpu.device) for tensor in batch]
        replay = gpu.capture(lambda own=own, inputs=inputs, outputs=outputs: outputs.append(own(*inputs)))
        steps.append((replay, inputs, outputs[0], layer.expected(*batch)))
    for _ in range(rounds):
        with getattr(gpu, "asynchronous", contextlib.nullcontext)():
            for index, (replay, *_) in enumerate(steps):
                mover.step()
                replay()
                if index % 3 == 0:  # the host is then at most three steps ahead
                    wait_for_stream(gpu)
        worst = max(worst, *(relative_error(out.cpu(), expected) for *_, out, expected in steps))
    return worst, mover.swaps


def test_every_step_agrees_under_constant_swapping(layers, gpu, monkeypatch):
    rounds = 4 if SANITIZING else 80
    worst, swaps = worst_error_while_swapping(layers, gpu, monkeypatch, rounds)
    assert worst <= TOLERANCE["precise"] and swaps >= rounds * STEPS / 8


@pytest.mark.parametrize("delay", ["copy_delay_us", "kernel_delay_us"])
def test_whichever_stream_lags(layers, delay, gpu, emulator, monkeypatch):
    setattr(emulator, delay, {"copy_delay_us": 5000, "kernel_delay_us": 500}[delay])
    worst, swaps = worst_error_while_swapping(layers, gpu, monkeypatch, rounds=4)
    assert worst <= TOLERANCE["precise"] and swaps >= 4


@pytest.mark.skipif(bool(SANITIZING), reason="it races on purpose")
def test_without_its_events_a_swap_gives_wrong_numbers(layers, gpu, emulator, monkeypatch):
    adapting(layers[0], gpu, [0]), adapting(layers[1], gpu, [0])  # the start-up checks would notice too
    emulator.copy_delay_us, emulator.ignores_events = 20_000, True
    assert worst_error_while_swapping(layers, gpu, monkeypatch, rounds=1)[0] > 0.1


def test_a_swap_waits_for_nothing_and_allocates_nothing(layers, gpu, emulator, monkeypatch):
    built = adapting(layers[0], gpu, [0, 1])
    mover, before = restless_mover([built], monkeypatch), (emulator.synchronizations, emulator.allocations)
    with gpu.asynchronous():
        emulator.is_paused = True
        for _ in range(5):
            mover.step()
        assert VACANT in built.device_experts and mover.swaps == 0
    mover.step()
    assert VACANT not in built.device_experts and mover.swaps == 1
    assert (emulator.synchronizations, emulator.allocations) == before


@pytest.mark.parametrize("pin", ["1TiB", "0"])
@pytest.mark.parametrize("cpu_is_stuck", [False, True])
def test_no_piece_is_copied_while_the_cpu_runs_its_share(pin, cpu_is_stuck, layers, gpu, emulator, monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_PIN", pin)
    monkeypatch.setattr(workspace, "PIECE_BYTES", 1024)
    built, batch = adapting(layers[0], gpu, [0, 1]), layers[0].batch(1, top_k=6)
    if cpu_is_stuck:  # for a workspace of its own
        monkeypatch.setattr(workspace, "PATIENCE_SECONDS", 0.5)
        monkeypatch.setattr(workspace, "PIECE_BYTES", 2048)
        built = adapting(layers[0], gpu, [0, 1])
    uploads, entered, release = built.uploads_for([built]), threading.Event(), threading.Event()
    intercept(built, lambda: (entered.set(), release.wait()))
    uploads.remap([SlotChange(0, 0, NO_SLOT)])
    graph = Graph(gpu, built, batch)
    with gpu.asynchronous():
        try:
            graph.replay()
            entered.wait()
            waits = emulator.waits_for_memory
            uploads.start([SlotChange(0, 5, 0)], 0)
            if cpu_is_stuck:  # the watchdog lets the uploads go on, or nothing could ever be freed
                assert once(lambda number: number == 0, uploads.last_arrived) == 0
                return
            time.sleep(0.1)
            assert uploads.last_arrived() == -1
        finally:
            release.set()
    assert uploads.last_arrived() == 0 and emulator.waits_for_memory - waits >= built.expert_bytes // 1024
    uploads.remap([SlotChange(0, 5, 0)])
    assert built.device_experts == [5, 1] and layers[0].error(graph, *batch) <= TOLERANCE["precise"]


def test_no_piece_passes_the_gate_early_while_the_one_before_it_is_copied(layers, gpu, emulator, monkeypatch):
    monkeypatch.setattr(workspace, "PIECE_BYTES", 256)
    built, batch = adapting(layers[0], gpu, [0, 1]), layers[0].batch(1, top_k=6)
    uploads, entered, release = built.uploads_for([built]), threading.Event(), threading.Event()
    intercept(built, lambda: (entered.set(), release.wait()))
    uploads.remap([SlotChange(0, 0, NO_SLOT)])
    graph = Graph(gpu, built, batch)
    emulator.evaluates_waits_early = True
    with gpu.asynchronous():
        try:
            emulator.is_paused = emulator.holds_copies = True
            uploads.start([SlotChange(0, 5, 0)], 0)
            emulator.is_paused = False
            time.sleep(0.1)  # the CPU is idle, so any wait that is evaluated now passes
            graph.replay()
            entered.wait()
            emulator.holds_copies = False
            time.sleep(0.1)
            assert uploads.last_arrived() == -1
        finally:
            emulator.holds_copies = False
            release.set()
    assert uploads.last_arrived() == 0


def test_a_step_goes_on_while_an_upload_does(layers, gpu, emulator, monkeypatch, doorbell):
    built, batch = adapting(layers[0], gpu, [0, 1]), layers[0].batch(2, top_k=6)
    mover, graph = restless_mover([built], monkeypatch), Graph(gpu, built, batch)
    with gpu.asynchronous():
        emulator.holds_copies = True
        try:
            for _ in range(3):
                mover.step()
                graph.replay()
                gpu.drain()
        finally:
            emulator.holds_copies = False
        assert mover.swaps == 0 and relative_error(graph.output, layers[0].expected(*batch)) <= TOLERANCE["precise"]


def test_layers_of_two_shapes_change_more_experts_at_once_than_a_launch_holds(gpu):
    layers = [random_layer("int4", 140, width, 32) for width in (32, 64)]
    built = [adapting(layer, gpu, range(70)) for layer in layers]
    uploads, pairs = built[0].uploads_for(built), [(index, slot) for index in range(2) for slot in range(70)]
    uploads.remap([SlotChange(index, slot, NO_SLOT) for index, slot in pairs])
    uploads.start(arriving := [SlotChange(index, 139 - slot, slot) for index, slot in pairs], 7)
    gpu.synchronize()
    assert uploads.last_arrived() == 146
    uploads.remap(arriving)
    for layer, own in zip(layers, built, strict=True):
        assert layer.error(Graph(gpu, own, batch := layer.batch(1, top_k=140)), *batch) <= TOLERANCE["precise"]
        assert own.route_counts().resident == 70


def test_a_failed_copy_touches_nothing_in_use(layers, gpu, emulator, monkeypatch, log):
    layer, built = layers[0], adapting(layers[0], gpu, [0])
    mover, batch = restless_mover([built], monkeypatch), layer.batch(8, top_k=6)
    graph = Graph(gpu, built, batch)
    emulator.garbles_copies = True
    for _ in range(2):
        mover.step()
        assert layer.error(graph, *batch) <= TOLERANCE["precise"]
    assert (built.device_experts, mover.failures, built.route_counts().resident) == ([VACANT], 2, 0)
    assert "experts stay where they are, because CUDA failed while copying an expert" in log.text
    emulator.garbles_copies = False
    for _ in range(2):
        mover.step()
        assert layer.error(graph, *batch) <= TOLERANCE["precise"]
    assert (mover.swaps, built.route_counts().resident) == (1, 8)


@pytest.mark.parametrize("tokens", [40, 230])
def test_long_prompts_stream_and_keep_experts_under_constant_swapping(tokens, layers, gpu, monkeypatch):
    layer, built = layers[0], adapting(layers[0], gpu, [0, 1])
    built.break_even_routes, mover, routes = 1, restless_mover([built], monkeypatch), 0
    for seed in range(4):
        mover.step()
        batch = padded_batch(layer, tokens, seed=seed)
        out = built(*(each.to(gpu.device) for each in batch)).cpu()
        gpu.synchronize()
        assert relative_error(out, layer.expected(*batch)) <= TOLERANCE["precise"]
        routes += int((batch[1] >= 0).sum())
    assert 1 <= mover.kept < mover.swaps and built.usage().routes == routes


def test_a_prompt_leaves_its_busiest_experts_on_the_gpu_with_no_copy_of_their_own(gpu, emulator):
    layer = random_layer("int4", 12, 256, 256)  # a buffer holds two
    built, (x, _, weights) = adapting(layer, gpu, [0, 1, 2]), layer.batch(60, top_k=1)
    built.break_even_routes, mover = 2, Mover([built])
    ids = torch.tensor([9] * 18 + [4] * 14 + [1] * 13 + [7] * 10 + [3] * 4 + [5])[:, None]
    graph, before = Graph(gpu, built, few := layer.batch(1, top_k=12)), emulator.copied_bytes
    built(x, ids, weights)
    assert built.device_experts == [0, 1, 2]  # it was no traffic
    streamed, before = emulator.copied_bytes - before, emulator.copied_bytes
    mover.step()
    assert layer.error(built, x, ids, weights) <= TOLERANCE["precise"]
    assert sorted(built.device_experts) == [1, 4, 9] and emulator.copied_bytes - before == streamed
    resident = built.route_counts().resident
    assert layer.error(graph, *few) <= TOLERANCE["precise"] and built.route_counts().resident == resident + 3


@pytest.mark.parametrize(("held", "break_even"), [([1, 4], math.inf), ([1, 4], 1), ([], math.inf), (None, math.inf)])
@pytest.mark.parametrize("tokens", [5, 230])
def test_every_route_is_counted_once(layers, held, break_even, tokens, gpu):
    experts, batch = split(layers[0], held, break_even), padded_batch(layers[0], tokens)
    batch[1][0, 0] = 6
    experts(*batch)
    Graph(gpu, experts, batch)(*batch)
    counts = 2 * np.bincount(batch[1].flatten() + 1, minlength=8)[1:7]
    usage = experts._layer.usage()
    assert experts._layer.route_counts().by_expert.tolist() == counts.tolist()
    assert (usage.routes, usage.inactive_routes) == (counts.sum(), 4 * tokens - counts.sum())
    assert usage.gpu_routes == counts[range(6) if held is None else held].sum()
    assert bool(usage.streamed_routes) == (break_even == 1 and tokens > 16)


def test_traffic_moves_experts_and_warm_up_does_not(layers, gpu):
    built, monitor = adapting(layers[0], gpu, [0, 1]), Monitor()
    monitor.attach([built], "0")
    x, ids, weights = (tensor.to(gpu.device) for tensor in layers[0].batch(4))
    step = monitor.watching(lambda *hot: (built(x, ids.new_tensor(hot).expand_as(ids), weights), gpu.synchronize()))
    for _ in range(40):
        step(2, 3)
    monitor.ending_warm_up(lambda: None)()
    for _ in range(20):
        step(4, 1)
    usage = monitor.usage()
    assert (built.device_experts, usage.swaps, usage.routes) == ([4, 1], 1, 20 * 8) and usage.gpu_routes > 20 * 4
