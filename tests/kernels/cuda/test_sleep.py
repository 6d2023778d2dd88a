"""Memory that is given back and restored under graphs. On the emulated GPU, touching it in between is a fault."""

import pytest

from moe_plugin import Activation
from moe_plugin.backends.base import Options, Split
from moe_plugin.backends.building import pack_and_build
from moe_plugin.backends.cpu.selection import configure
from moe_plugin.backends.gpu.uploads import VACANT, SlotChange
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.host import memory
from moe_plugin.serving.sleep import Sleeper
from moe_plugin.serving.telemetry.monitor import Monitor
from moe_plugin.util.errors import PluginError
from support.garbage import collect_garbage
from support.oracle import TOLERANCE, random_layer, relative_error, same_bits
from support.serving.stores import Paged
from support.splits import Graph
from support.swapping import restless_mover

HELD = [0, 7, 3, 9]


@pytest.fixture(scope="module")
def layer():
    return random_layer("int4", 12, 64, 64, bias=True)


@pytest.fixture
def build(layer, gpu, tmp_path):
    """Returns two layers, and the monitor and the sleeper that a worker would have."""

    def build(split=Split.ADAPTING, from_store=False, held=HELD):
        if from_store:
            layers = Paged([layer] * 2, tmp_path, slots=2, backend=gpu, held=held, split=split, may_sleep=True).layers
        else:
            weights = [layer.samples[name].weight() for name in ("gate", "up", "down")]
            definition = LayerDefinition(*weights, Activation(layer.activation))
            builder = gpu.prepare(configure(definition, Options(threads=2, may_sleep=True)), split)
            layers = [pack_and_build(builder, definition, held) for _ in range(2)]
        monitor, sleeper = Monitor(0), Sleeper()
        monitor.attach(layers, "0")
        sleeper.add(monitor)
        collect_garbage()
        return layers, monitor, sleeper

    collect_garbage()
    yield build
    gpu.runtime.moe_cuda_restore_memory(gpu.index)
    gpu.runtime.moe_cuda_allow_sleep(False)


@pytest.mark.parametrize(
    ("split", "from_store"),
    [(Split.ADAPTING, False), (Split.ADAPTING, True), (Split.FIXED, False), (Split.NONE, False)],
)
def test_graphs_give_the_same_bits_after_sleep(split, from_store, layer, build, gpu):
    layers, monitor, sleeper = build(split, from_store, range(12) if split is Split.NONE else HELD)
    batch = layer.batch(4, 6)
    graphs = [Graph(gpu, each, batch) for each in layers]
    before = [graph(*batch) for graph in graphs]
    assert relative_error(before[0], layer.expected(*batch)) <= TOLERANCE["fast"]
    for _ in range(2):
        sleeper.sleep()
        assert monitor.held()["gpu"] == 0
        sleeper.wake()
        assert monitor.held()["gpu"] and all(map(same_bits, before, (graph(*batch) for graph in graphs)))


def test_all_but_the_small_tables_is_given_back_and_experts_in_ram_are_not_copied(build, emulator):
    copied = {}
    for split in (Split.ADAPTING, Split.FIXED):
        collect_garbage()
        others = emulator.device_bytes
        layers, monitor, sleeper = build(split)
        awake, copied[split], experts = emulator.device_bytes, -emulator.copied_bytes, monitor.held()["gpu"]
        sleeper.sleep()
        copied[split] += emulator.copied_bytes
        assert emulator.device_bytes - others < min(experts, (awake - others) / 100)
        sleeper.wake()
        assert emulator.device_bytes == awake
        del layers, monitor, sleeper
    assert copied[Split.FIXED] - copied[Split.ADAPTING] >= experts


def test_uploads_and_prefetches_end_before_sleep_and_none_starts_during_it(layer, build, gpu, emulator, monkeypatch):
    layers, monitor, sleeper = build()
    monitor._mover, batch = restless_mover(layers, monkeypatch), layer.batch(40, 6)
    emulator.copy_delay_us, outputs = 2000, []
    for each in layers:
        each.break_even_routes, each.chooser = 1, None
    step, empty_step = monitor.watching(lambda: [each(*batch) for each in layers]), monitor.watching(list)
    for _ in range(3):
        outputs += step() + step()
        while VACANT not in layers[0].device_experts:
            empty_step()
        with gpu.asynchronous():
            outputs.append(layers[0](*batch))  # which ends by fetching for the second
            sleeper.sleep()
        work = emulator.copied_bytes, emulator.kernels
        empty_step()
        with pytest.raises(PluginError, match="Wake the server first"):
            layers[0](*batch)
        with pytest.raises(PluginError, match="Wake the server first"):
            monitor._mover._uploads.start([SlotChange(0, 1, 0)], 0)
        gpu.synchronize()
        assert (emulator.copied_bytes, emulator.kernels) == work
        sleeper.wake()
        outputs.append(layers[1](*batch))
    assert max(relative_error(each, layer.expected(*batch)) for each in outputs + step()) <= TOLERANCE["fast"]
    assert monitor.usage().swaps >= 6 and monitor.usage().streamed_routes


@pytest.mark.parametrize("split", [Split.ADAPTING, Split.FIXED])
def test_waking_on_a_full_card_fails_and_can_be_tried_again(split, layer, build, gpu, emulator):
    layers, monitor, sleeper = build(split)
    graph = Graph(gpu, layers[0], batch := layer.batch(4, 6))
    before, awake, capacity = graph(*batch), emulator.device_bytes, emulator.capacity
    sleeper.sleep()
    emulator.capacity = awake - 1
    with pytest.raises(PluginError, match=r"cannot wake yet: .*out of memory.*free some of its memory"):
        sleeper.wake()
    assert monitor.is_asleep
    emulator.capacity = capacity
    sleeper.wake()
    assert same_bits(graph(*batch), before) and emulator.device_bytes == awake


def test_with_no_ram_for_them_the_experts_stay(layer, build, emulator, monkeypatch, caplog):
    layers, monitor, sleeper = build(Split.FIXED)
    awake, batch = emulator.device_bytes, layer.batch(4, 6)
    monkeypatch.setattr(memory, "available_bytes", lambda: 1000)
    sleeper.sleep()
    assert "during sleep, because the GPU's experts and buffers need" in caplog.text
    assert emulator.device_bytes == awake and not monitor.is_asleep
    assert relative_error(layers[0](*batch), layer.expected(*batch)) <= TOLERANCE["fast"]
