"""Experts that move while their layers run."""

import threading

import pytest

from moe_plugin.backends.gpu.uploads import NO_SLOT, VACANT, SlotChange
from moe_plugin.backends.vulkan import backend as gpu_module
from moe_plugin.backends.vulkan.uploads import VulkanUploads
from moe_plugin.util.errors import PluginError
from support.devices.vulkan import OUT_OF_DEVICE_MEMORY
from support.oracle import TOLERANCE, random_layer
from support.splits import intercept, padded_batch
from support.swapping import adapting, restless_mover


@pytest.fixture(scope="module")
def layers():
    """Of two sizes, which share one workspace."""
    return [random_layer(case, 6, 32, 32, bias=True, seed=seed) for seed, case in enumerate(("int4", "int8"))]


def wait_for(uploads, number):
    while uploads.last_arrived() < number:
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


def test_a_swap_that_copies_another_expert_gives_wrong_numbers(layers, monkeypatch):
    stock = VulkanUploads.start

    def start(uploads, changes, first_number):
        stock(uploads, [change._replace(expert=0) for change in changes], first_number)

    monkeypatch.setattr(VulkanUploads, "start", start)
    assert worst_error_while_swapping(layers, monkeypatch, swaps=10) > 0.1


def with_a_vacant_slot(layer):
    built = adapting(layer, gpu_module.BACKEND.open(), [0, 1])
    (uploads := built.uploads_for([built])).remap([SlotChange(0, 0, NO_SLOT)])
    return built, uploads, layer.batch(1, top_k=6)


def test_calls_go_on_during_a_copy_and_an_abandoned_one_cannot_land_later(layers, loader):
    (built, uploads, batch), entered, release = with_a_vacant_slot(layers[0]), threading.Event(), threading.Event()

    def hold_copies():
        if threading.current_thread() is not threading.main_thread():
            entered.set()
            release.wait()

    loader.calls.clear()
    loader.answers["BeginCommandBuffer"] = hold_copies
    try:
        uploads.start([SlotChange(0, 2, 0)], 0)
        uploads.start([SlotChange(0, 3, 0)], 1)
        entered.wait()
        assert uploads.last_arrived() == -1 and layers[0].error(built, *batch) <= TOLERANCE["precise"]
    finally:
        release.set()
    wait_for(uploads, 1)
    uploads.remap([SlotChange(0, 3, 0)])
    assert built.device_experts == [3, 1] and layers[0].error(built, *batch) <= TOLERANCE["precise"]
    assert not loader.calls["AllocateMemory"]


def test_no_piece_is_copied_while_a_layer_runs(layers, unchecked):
    (built, uploads, batch), seen = with_a_vacant_slot(layers[0]), []

    def during_the_cpus_share():
        uploads.start([SlotChange(0, 2, 0)], 0)
        threading.Event().wait(0.2)
        seen.append(uploads.last_arrived())

    intercept(built, during_the_cpus_share)
    built(*batch)
    wait_for(uploads, 0)
    assert seen == [-1]


def test_a_failed_copy_touches_nothing_in_use(layers, loader):
    built, uploads, batch = with_a_vacant_slot(layers[0])
    loader.answers["QueueSubmit"] = lambda: OUT_OF_DEVICE_MEMORY
    uploads.start([SlotChange(0, 4, 0)], 0)
    with pytest.raises(PluginError, match="out of device memory"):
        wait_for(uploads, 0)
    loader.answers.clear()
    assert built.device_experts == [VACANT, 1] and layers[0].error(built, *batch) <= TOLERANCE["precise"]
    uploads.start([SlotChange(0, 4, 0)], 1)
    wait_for(uploads, 1)
    uploads.remap([SlotChange(0, 4, 0)])
    assert layers[0].error(built, *batch) <= TOLERANCE["precise"]
