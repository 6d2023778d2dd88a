"""What the device holds, as the driver and the system see it."""

import gc

import pytest
import torch

from moe_plugin import Experts
from moe_plugin.backends.vulkan import experts as layer_module
from moe_plugin.util.errors import OutOfMemoryError, PluginError
from support import formats
from support.devices.vulkan import DEVICE_LOCAL, OUT_OF_DEVICE_MEMORY, WITHOUT_SHADER
from support.memory import resident_bytes
from support.oracle import TOLERANCE, random_layer, same_bits
from support.selection import shares


def repeated(sample, count):
    tensors = {name: [value[0]] * count for name, value in sample.arguments.items() if name != "block"}
    return sample.weight(**tensors)


def test_every_format_stays_packed_in_the_devices_own_memory(loader, exhaustive):
    random_layer("int4").experts(device="vulkan")  # makes the buffers that all layers share
    for case in sorted(set(formats.TABLE) - set(WITHOUT_SHADER)):
        if not exhaustive and shares.codec_of(case) not in shares.ON_GPUS:
            continue
        sample = formats.sample(case, (1, 256, 256))
        weight, allocations = repeated(sample, 4), loader.calls["AllocateMemory"]
        allocations.clear()
        Experts(gate=weight, up=weight, down=weight, device="vulkan")
        sizes, types = zip(*allocations, strict=True)
        assert 0.99 <= sum(sizes) / (12 * sample.source_bytes) <= 1.05 and set(types) == {DEVICE_LOCAL}, case


def test_the_process_holds_no_second_copy_and_frees_the_first():
    """A software device's memory is the process's own."""
    up, down = formats.sample("iq4_nl", (1, 1024, 1024)), formats.sample("q5_0", (1, 1024, 1024))
    stored = 128 * (up.source_bytes + down.source_bytes)

    def build(count):
        return Experts(up=repeated(up, count), down=repeated(down, count), activation="relu2", device="vulkan")

    build(2)
    gc.collect()
    before, experts = resident_bytes(), build(128)
    assert resident_bytes() - before <= 1.05 * stored and stored <= experts.nbytes <= 1.05 * stored
    del experts
    assert resident_bytes() - before <= 0.05 * stored


@pytest.mark.parametrize(("bank_bytes", "banks"), [(layer_module.BANK_BYTES, 1), (50 << 20, 4)])
def test_a_bank_may_exceed_the_range_of_a_storage_buffer(bank_bytes, banks, loader, monkeypatch):
    """That is 128 MiB on lavapipe. The last of these experts lies beyond it, and differs from the rest."""
    monkeypatch.setattr(layer_module, "BANK_BYTES", bank_bytes)
    layer, count = random_layer("q8_0", 2, 512, 512), 200
    weights = {
        name: sample.weight(
            data=[sample.arguments["data"][int(expert == count - 1)] for expert in range(count)],
            global_scale=sample.extras["global_scale"][(torch.arange(count) == count - 1).long()],
        )
        for name, sample in layer.samples.items()
    }
    experts, (x, ids, route_weights) = Experts(**weights, device="vulkan"), layer.batch(2)
    sizes = [size for size, _ in loader.calls["AllocateMemory"] if size % (experts.nbytes // count) == 0]
    assert len(sizes) == banks and sum(sizes) == experts.nbytes > 150 << 20
    assert layer.error(lambda *_: experts(x, ids * (count - 1), route_weights), x, ids, route_weights) <= 1e-5


def test_experts_that_exceed_the_drivers_budget_are_refused(loader):
    loader.controls.budget = 250_000
    with pytest.raises(OutOfMemoryError, match=r"4 experts need .* vulkan:0 .* at most 2 in device_experts"):
        random_layer("int4").experts(device="vulkan")


def test_running_out_of_device_memory_is_an_error_that_leaks_and_spoils_nothing(loader):
    layer = random_layer("int4")
    first, batch = layer.experts(device="vulkan"), layer.batch(1)
    before = first(*batch)
    loader.calls.clear()
    loader.answers["AllocateMemory"] = lambda: OUT_OF_DEVICE_MEMORY * (len(loader.calls["AllocateMemory"]) > 1)
    with pytest.raises(PluginError, match=r"allocate \d+ bytes: out of device memory. Free some, or put fewer"):
        layer.experts(device="vulkan")
    assert len(loader.calls["FreeMemory"]) == 1
    loader.answers.clear()
    assert same_bits(first(*batch), before)
    assert layer.error(layer.experts(device="vulkan"), *batch) <= TOLERANCE["precise"]
