"""Experts that move while graphs replay, and the counts that move them."""

import contextlib
import math

import numpy as np
import pytest
import torch

from moe_plugin.serving.telemetry.monitor import Monitor
from support.oracle import TOLERANCE, random_layer, relative_error
from support.sanitizers import SANITIZING
from support.splits import Graph, padded_batch, split
from support.swapping import adapting, restless_mover

STEPS = 25  # between two waits for the GPU


@pytest.fixture(scope="module")
def layers():
    """Of two sizes, which share one staging buffer."""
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
        assert built.device_experts == [0, 1]
    mover.step()
    assert built.device_experts != [0, 1] and (emulator.synchronizations, emulator.allocations) == before


def test_a_failed_copy_leaves_the_old_placement_working(layers, gpu, emulator, monkeypatch, log):
    layer, built = layers[0], adapting(layers[0], gpu, [0, 1])
    mover, batch = restless_mover([built], monkeypatch), layer.batch(8, top_k=6)
    graph = Graph(gpu, built, batch)
    emulator.garbles_copies = True
    for _ in range(2):
        mover.step()
        assert layer.error(graph, *batch) <= TOLERANCE["precise"]
    assert (built.device_experts, mover.failures, built.route_counts().resident) == ([0, 1], 2, 2 * 8 * 2)
    assert "experts stay where they are, because CUDA failed while copying an expert" in log.text
    emulator.garbles_copies = False
    for _ in range(2):
        mover.step()
        assert layer.error(graph, *batch) <= TOLERANCE["precise"]
    assert mover.swaps == 1


def test_long_prompts_stream_what_is_on_the_cpu_now(layers, gpu, monkeypatch):
    layer, built = layers[0], adapting(layers[0], gpu, [0, 1])
    built.break_even_routes, mover, batch = 1, restless_mover([built], monkeypatch), padded_batch(layer, 40)
    for _ in range(4):
        mover.step()
        assert layer.error(lambda *inputs: built(*(each.to(gpu.device) for each in inputs)).cpu(), *batch) <= 5e-3
    assert mover.swaps >= 1 and built.route_counts().streamed > 0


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
