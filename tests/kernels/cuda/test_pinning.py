"""The budget for pinned memory, what pinning costs, and the ring for experts beyond it."""

import contextlib
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from moe_plugin.backends.base import Options
from moe_plugin.backends.cuda import pinning, rates
from moe_plugin.backends.gpu.uploads import NO_SLOT, SlotChange
from moe_plugin.checkpoint.location import Location
from moe_plugin.host import cores
from moe_plugin.serving.engine_device import EngineDevice
from moe_plugin.serving.telemetry.monitor import Monitor
from moe_plugin.serving.worker import taking_over
from moe_plugin.util.errors import PluginError
from support.devices.sanitizers import SANITIZING
from support.garbage import collect_garbage
from support.oracle import TOLERANCE, random_layer, same_bits
from support.selection.marks import exhaustive_row
from support.serving.loading import Checkpoint
from support.splits import split
from support.swapping import adapting, restless_mover

GIB = 1 << 30


@pytest.fixture(scope="module")
def layer():
    """Each of its experts goes round the ring more than once."""
    return random_layer("int4", 6, 256, 256)


@pytest.fixture
def first(layer, emulator):
    """It has made the workspace, and is pinned."""
    return split(layer, [], 1)


def allow(size):
    """The `gpu` fixture restores the variable."""
    os.environ["MOE_PLUGIN_PIN"] = f"{size / 2**20:.20f}MiB"


def test_layers_are_pinned_until_the_budget_is_spent_and_freed_ones_give_theirs_back(layer, first, emulator, log):
    allow(int(2.5 * first.nbytes))
    before = emulator.pinned_bytes
    others = [split(layer, []) for _ in range(3)]
    assert [each._layer.is_pinned for each in others] == [True, False, False]
    assert (emulator.pinned_bytes - before) // first.nbytes == 1 and log.text.count("--moe-pin sets") == 1
    del others
    collect_garbage()
    assert split(layer, [])._layer.is_pinned


@pytest.mark.parametrize("layers_in_budget", [0, 1, 9])
def test_the_cost_covers_the_vram_that_pinning_takes(layers_in_budget, layer, first, gpu, emulator):
    allow((1 + layers_in_budget) * first.nbytes)
    cost = gpu.page_table_bytes(min(2 * first.nbytes, gpu.pinnable_bytes(Options())))

    def taken(per_gib):
        emulator.page_table_bytes_per_gib, before = per_gib, gpu.free_bytes()
        built = [split(layer, []) for _ in range(2)]
        return before - gpu.free_bytes() if built else 0

    assert cost - 2 <= taken(3 << 20) - taken(0) <= cost and bool(cost) == bool(layers_in_budget)
    assert pinning.page_table_bytes(500 * GIB) == 1500 << 20


@pytest.mark.parametrize("spare", [0.1, 0.9])
def test_a_refusal_leaves_head_room(spare, layer, first, emulator, monkeypatch, log):
    monkeypatch.setattr(pinning, "HEAD_ROOM_BYTES", int(1.5 * first.nbytes))
    emulator.pin_limit = emulator.pinned_bytes + int((3 + spare) * first.nbytes)
    others = [split(layer, [], 1) for _ in range(5)]
    assert [each._layer.is_pinned for each in others] == [True, False, False, False, False]
    assert emulator.pin_limit - emulator.pinned_bytes >= pinning.HEAD_ROOM_BYTES
    assert log.text.count("would not pin") == 1
    batch = layer.batch(20)
    others[2]._layer.break_even_routes = 1
    assert same_bits(others[2](*batch), first(*batch))


@pytest.mark.parametrize(("spare", "pinned"), [(0.5, [True, False]), (2, [True, True])])
def test_a_last_layer_that_only_just_fits_is_given_back(spare, pinned, layer, first, emulator, monkeypatch):
    monkeypatch.setattr(pinning, "HEAD_ROOM_BYTES", first.nbytes)
    emulator.pin_limit = emulator.pinned_bytes + int((1 + spare) * first.nbytes)
    second = split(layer, [])
    assert second._layer.is_pinned
    pinning.pinned.leave_head_room()
    assert [each._layer.is_pinned for each in (first, second)] == pinned


@pytest.mark.parametrize("slow", [exhaustive_row(None), "copy_delay_us", "kernel_delay_us"])
def test_experts_that_are_not_pinned_stream_through_the_ring(slow, layer, first, emulator):
    allow(0)
    batch = layer.batch(20)
    experts, expected = split(layer, [], 1), first(*batch)
    if slow:
        setattr(emulator, slow, 2000)
    before = emulator.copied_bytes, emulator.pageable_bytes
    assert same_bits(experts(*batch), expected)
    assert emulator.copied_bytes - before[0] > first.nbytes / 2 and emulator.pageable_bytes - before[1] < 1000


@pytest.mark.skipif(bool(SANITIZING), reason="it races on purpose")
def test_without_its_events_the_ring_gives_wrong_numbers(layer, first, gpu, emulator, monkeypatch):
    allow(0)
    batch = layer.batch(4, top_k=6)
    built = adapting(layer, gpu, [0])
    emulator.copy_delay_us, emulator.ignores_events = 20_000, True
    (uploads := built.uploads_for([built])).remap([SlotChange(0, 0, NO_SLOT)])
    uploads.start([SlotChange(0, 1, 0)], 0)
    gpu.synchronize()  # so that only the ring's own order is at fault
    uploads.remap([SlotChange(0, 1, 0)])
    assert layer.error(built, *batch) > 0.1


def test_a_swap_through_the_ring_waits_for_nothing(layer, first, gpu, emulator, monkeypatch):
    allow(0)
    built = adapting(layer, gpu, [0, 1])
    mover, before = restless_mover([built], monkeypatch), (emulator.synchronizations, emulator.pageable_bytes)
    with gpu.asynchronous():
        emulator.is_paused = True
        mover.step()
    mover.step()
    assert mover.swaps == 1 and (emulator.synchronizations, emulator.pageable_bytes) == before
    assert layer.error(built, *layer.batch(4, top_k=6)) <= TOLERANCE["precise"]


def test_the_ring_works_on_the_device(layer, gpu, monkeypatch):
    pinned, batch = split(layer, [2], 1), layer.batch(40)
    allow(0)
    through_ring = split(layer, [2], 1)
    assert pinned._layer.is_pinned and not through_ring._layer.is_pinned
    assert same_bits(through_ring(*batch), pinned(*batch)) and through_ring._layer.route_counts().streamed > 0


def test_a_slower_ring_streams_less(layer, first, monkeypatch):
    usual = layer.experts(device="cuda", device_experts=[])._layer
    allow(0)
    seconds = 6 * 4 * usual.break_even_routes * usual._route_seconds
    monkeypatch.setattr(rates, "least_seconds", lambda _: seconds)
    assert layer.experts(device="cuda", device_experts=[])._layer.break_even_routes == 4 * usual.break_even_routes


def test_a_worker_applies_its_settings_and_shares_the_budget(emulator, monkeypatch):
    checkpoint, served, checked = Checkpoint("ct-int4", 64, 64), [], []

    @contextlib.contextmanager
    def replacing_moe_methods(loader, declared):
        served.append(loader.declare(checkpoint.shard, checkpoint.declare()))
        declared(torch.nn.Module())
        yield

    worker = SimpleNamespace(
        settings={"placement": "cpu", "pin": "8G", "hand_off": "host-functions"},
        location=lambda: Location("made-up"),
        may_hold_only_dense_layers=lambda: True,
        place_on_host=lambda: (0, 4),
        pipeline=cores.Pipeline,
        spans_hosts=lambda: False,
        may_sleep=lambda: False,
        is_batch_invariant=lambda: False,
        flag_against_memory_operations=lambda: None,
        engine_device=lambda: EngineDevice(is_cuda=True),
        replacing_moe_methods=replacing_moe_methods,
    )
    monkeypatch.setattr(cores, "worker_cores", lambda *_: cores.process_cores())
    monkeypatch.setattr(pinning.pinned, "leave_head_room", lambda: checked.append(pinning.pinned.pinned_bytes))
    with taking_over(worker, Monitor()):
        checkpoint.load(served[0])
    layer = served[0].experts
    assert (pinning.limit_of(layer.config.options), checked) == (2 * GIB, [layer.host_bytes])
    assert layer.uses_host_functions


def bytes_kept_from_children(bank):
    """Only that memory is counted, since other layers may be freed at any time."""
    smaps = Path("/proc/self/smaps").read_text()
    kept = 0
    for start, end, flags in re.findall(r"^([0-9a-f]+)-([0-9a-f]+) (?s:.*?)^VmFlags:(.*)$", smaps, re.MULTILINE):
        if "dc" in flags.split():
            kept += max(0, min(int(end, 16), bank.stop) - max(int(start, 16), bank.start))
    return kept


def test_only_what_is_pinned_is_kept_from_a_fork(layer, first):
    (pages,) = first._layer.on_host.banks
    bank = range(pages.address, pages.address + first.nbytes)
    assert bytes_kept_from_children(bank) == first.nbytes
    first._layer.unpin()
    assert bytes_kept_from_children(bank) == 0


@pytest.mark.skipif(bool(SANITIZING), reason="a sanitizer's own threads do not survive a fork")
def test_a_forked_child_gets_an_error_and_can_still_use_the_cpu(layer, first, gpu):
    on_cpu, batch = layer.experts(), layer.batch(3)
    expected, uploads = on_cpu(*batch), first._layer.uploads_for([first._layer])
    if (child := os.fork()) == 0:
        status = 1
        try:
            torch.set_num_threads(1)
            for attempt in (lambda: first(*batch), first._layer.route_counts, gpu.before_step, uploads.last_arrived):
                with pytest.raises(PluginError, match=r"forked .* 'spawn'"):
                    attempt()
            status = 0 if same_bits(on_cpu(*batch), expected) else 2
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0 and same_bits(first(*batch), expected)
