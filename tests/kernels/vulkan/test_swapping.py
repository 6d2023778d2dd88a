"""Experts that move while their layers run."""

import threading

import pytest

from moe_plugin.backends.vulkan import backend as gpu_module
from moe_plugin.util.errors import PluginError
from support.oracle import TOLERANCE, random_layer
from support.splits import padded_batch
from support.swapping import adapting, restless_mover
from support.vulkan import OUT_OF_DEVICE_MEMORY


@pytest.fixture(scope="module")
def layers():
    """Of two sizes, which share one staging buffer."""
    return [random_layer(case, 6, 32, 32, bias=True, seed=seed) for seed, case in enumerate(("int4", "int8"))]


def wait_until_staged(layer):
    while not layer.is_staged():
        threading.Event().wait(0.001)


def worst_error_while_swapping(layers, monkeypatch, swaps):
    built = [adapting(layer, gpu_module.BACKEND.open(), [0, 1]) for layer in layers]
    mover, worst, step = restless_mover(built, monkeypatch), 0, 0
    while mover.swaps < swaps and not mover.failures:
        mover.step()
        step += 1
        batch = padded_batch(layers[step % 2], 1 + step % 3, top_k=3, seed=step)
        worst = max(worst, layers[step % 2].error(built[step % 2], *batch))
    assert not mover.failures and all(
        0 < each.route_counts().resident < each.route_counts().by_expert.sum() for each in built
    )
    return worst


def test_every_step_agrees_under_constant_swapping(layers, monkeypatch):
    assert worst_error_while_swapping(layers, monkeypatch, swaps=500) <= TOLERANCE["precise"]


def test_a_swap_without_its_copy_gives_wrong_numbers(layers, monkeypatch):
    monkeypatch.setattr("moe_plugin.backends.vulkan.layer.VulkanLayer.stage", lambda *_: None)
    assert worst_error_while_swapping(layers, monkeypatch, swaps=10) > 0.1


def test_calls_go_on_during_a_copy_and_an_abandoned_one_cannot_land_later(layers, loader):
    first, second = (adapting(layer, gpu_module.BACKEND.open(), [0, 1]) for layer in layers)
    batch, entered, release = layers[0].batch(1, top_k=6), threading.Event(), threading.Event()

    def hold_copies():
        if threading.current_thread() is not threading.main_thread():
            entered.set()
            release.wait()

    loader.calls.clear()
    loader.answers["BeginCommandBuffer"] = hold_copies
    try:
        second.stage(2, 0)
        first.stage(3, 0)
        entered.wait()
        assert not first.is_staged() and layers[0].error(first, *batch) <= TOLERANCE["precise"]
    finally:
        release.set()
    wait_until_staged(first)
    first.admit(3, 0, evicted=0)
    assert first.device_experts == [3, 1] and layers[0].error(first, *batch) <= TOLERANCE["precise"]
    assert not loader.calls["AllocateMemory"]


def test_a_failed_copy_leaves_the_old_placement_working(layers, loader):
    layer, built = layers[0], adapting(layers[0], gpu_module.BACKEND.open(), [0, 1])
    batch = layer.batch(1, top_k=6)
    loader.answers["QueueSubmit"] = lambda: OUT_OF_DEVICE_MEMORY
    built.stage(4, 0)
    for attempt in (lambda: wait_until_staged(built), lambda: built.admit(4, 0, evicted=1)):
        with pytest.raises(PluginError, match="out of device memory"):
            attempt()
    loader.answers.clear()
    assert built.device_experts == [0, 1] and layer.error(built, *batch) <= TOLERANCE["precise"]
    built.stage(4, 0)
    wait_until_staged(built)
    built.admit(4, 0, evicted=1)
    assert layer.error(built, *batch) <= TOLERANCE["precise"]
