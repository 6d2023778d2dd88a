"""Experts that come from a store, beside a Vulkan device."""

import pytest

from moe_plugin.backends.base import Split
from moe_plugin.backends.vulkan.backend import VulkanBackend
from moe_plugin.serving.swapping.mover import Mover
from support.oracle import TOLERANCE, random_layer, relative_error, same_bits
from support.serving.stores import Model, Paged
from support.swapping import restless_mover


@pytest.mark.parametrize(("placement", "in_ram"), [({"placement": "gpu"}, 0), ({"gpu_experts": 2, "adapt": "off"}, 3)])
def test_a_store_that_the_cpu_wrote_serves_any_placement(placement, in_ram, tmp_path, unchecked):
    model, settings = Model(tmp_path), {"placement": "hybrid", "device": "vulkan", **placement}
    model.serve()
    layers = model.serve(**settings)
    assert model.found == 3 and sum(layer.on_host.slots for layer in layers) == in_ram
    assert same_bits(layers[1](*model.batch), model.serve(**settings, store=None)[1](*model.batch))


def test_the_next_start_has_the_hot_experts_on_the_device_unless_placement_is_fixed(tmp_path, unchecked):
    model, settings = Model(tmp_path), {"placement": "hybrid", "device": "vulkan", "gpu_experts": 1}
    layers, (x, ids, weights) = model.serve(**settings), model.batch
    mover, last = Mover(layers, clock=float), layers[0].experts - 1
    for step in range(70):  # the CPU sees more of the other expert than it ever did of the hot one
        mover.step()
        for layer in layers:
            layer(x[:1], ids.new_tensor([[last, 1 if step % 2 and step > 20 else -1]]), weights[:1, :2])
    layers[0].on_host.pager.save_scores()
    again = model.serve(**settings)
    assert [layer.device_experts for layer in again] == [[last]] * 3
    assert relative_error(again[1](*model.batch), model.checkpoint.layer.expected(*model.batch)) <= TOLERANCE["fast"]
    assert [layer.device_experts for layer in model.serve(**settings, adapt="off")] == [[0]] * 3


def test_every_step_agrees_while_experts_move_between_disk_ram_and_the_device(tmp_path, monkeypatch, unchecked):
    layer, gpu = random_layer("int4", 12, 64, 64, bias=True), VulkanBackend.open()
    paged = Paged([layer], tmp_path, slots=4, backend=gpu, held=[0, 1], split=Split.ADAPTING, precision="precise")
    mover = restless_mover(paged.layers, monkeypatch)
    for seed in range(80):
        mover.step()
        batch = layer.batch(50 if seed % 20 == 0 else 1, 4, seed=seed)
        assert relative_error(paged.layers[0](*batch), layer.expected(*batch)) <= TOLERANCE["precise"]
    assert mover.swaps >= 3 and not mover.failures
