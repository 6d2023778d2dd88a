"""Layers with slots for only some of their experts."""

import ctypes
import errno
import gc
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_plugin.host.cores import Cores
from moe_plugin.storage.layout import PAGE_BYTES
from moe_plugin.storage.store import entry, pager
from moe_plugin.storage.store.layer_file import MAGIC
from support import formats
from support.oracle import TOLERANCE, random_layer, relative_error, same_bits
from support.selection.marks import exhaustive_row
from support.serving.scraping import once
from support.serving.stores import Drive, Paged, flip_a_bit, settle
from support.splits import padded_batch

EXPERTS = 12


@pytest.fixture(scope="module")
def layer():
    return random_layer("int4", EXPERTS, 96, 64, bias=True)


def to(layer, *ids):
    """One token with these routes."""
    x, _, weights = layer.batch(1, len(ids))
    return x, torch.tensor([ids]), weights


@pytest.mark.parametrize("case", formats.TABLE)
@pytest.mark.parametrize(
    "nodes", [exhaustive_row(()), (0, 0, 1), exhaustive_row((0, 1, 2))], ids=["one-node", "uneven", "three"]
)
def test_every_format_gives_the_same_bits_from_disk(case, nodes, tmp_path, pretend_cores, monkeypatch):
    monkeypatch.setattr(pager, "PIECE_BYTES", 3 * PAGE_BYTES)
    unit = formats.unit(case)
    own = random_layer(case, 6, -(-203 // unit) * unit, -(-77 // unit) * unit, bias=True)
    paged = Paged([own], tmp_path, slots=2, cores=Cores(((0,), (1,), (2,)), nodes=nodes), threads=3)
    for seed, tokens in enumerate((1, 1, 7, 50, 1)):
        out = paged.layers[0](*(batch := padded_batch(own, tokens, 3, seed)))
        assert same_bits(out, paged.whole[0](*batch))
        assert relative_error(out, own.expected(*batch)) <= TOLERANCE["fast"]
    assert paged.layers[0].usage().missed_routes > 0


@pytest.mark.parametrize("variant", [{}, {"activation": "relu2"}, {"weight_on_input": True}], ids=str)
@pytest.mark.parametrize("case", ["int4", "bf16"])
def test_the_same_bits_on_every_tier(isa, precision, case, variant, tmp_path):
    own = random_layer(case, 6, 1024, 64, **variant)
    paged = Paged([own], tmp_path, slots=3, isa=isa, precision=precision)
    for tokens in (1, 16, 40):
        batch = own.batch(tokens, dtype=torch.bfloat16)
        assert same_bits(paged.layers[0](*batch), paged.whole[0](*batch))


def test_any_traffic_on_any_budget(layer, tmp_path):
    other = random_layer("int8", EXPERTS, 96, 64)  # whose experts are larger, and share the ring
    models = [layer, other, layer]

    @settings(max_examples=25)
    @given(
        st.integers(1, EXPERTS),
        st.integers(1, 9),
        st.lists(st.tuples(st.sampled_from([0, 1, 2, 5, 33, 90]), st.integers(1, 5)), min_size=1, max_size=6),
        st.booleans(),
    )
    def check(slots, ring, steps, fills):
        paged = Paged(models, tmp_path, slots, ring)
        if fills:
            paged.pager.start_filling([()] * 3)
        for seed, (tokens, top_k) in enumerate(steps):
            for own, from_disk, whole in zip(models, paged.layers, paged.whole, strict=True):
                batch = own.batch(tokens, top_k, seed=seed)
                assert torch.equal(from_disk(*batch), whole(*batch))

    check()


def test_eviction_takes_the_expert_with_the_lowest_decayed_count(layer, tmp_path):
    paged = Paged([layer], tmp_path, slots=3)
    for expert in [4] * 20 + [5] * 3 + [6] * 2 + [7]:
        paged.layers[0](*to(layer, expert))
    assert paged.in_ram() == [4, 5, 7]
    for _ in range(400):
        paged.layers[0](*to(layer, 7))
    for expert in (5, 8):
        paged.layers[0](*to(layer, expert))
    assert paged.in_ram() == [5, 7, 8]
    assert paged.experts_read() == [5] and paged.layers[0].usage().missed_routes == 5


def test_what_the_gpu_holds_leaves_first_and_what_is_being_copied_never(layer, tmp_path):
    paged = Paged([layer], tmp_path, slots=3)
    run, on_host = paged.layers[0], paged.layers[0].on_host
    for expert in [4] * 20 + [5, 6, 6]:
        run(*to(layer, expert))
    on_host.note_on_gpu(4, True)
    run(*to(layer, 7))
    assert paged.in_ram() == [5, 6, 7]
    assert all(map(on_host.hold, (5, 6, 7)))
    assert same_bits(run(*to(layer, 8, 9, 10)), paged.whole[0](*to(layer, 8, 9, 10)))
    assert paged.in_ram() == [5, 6, 7]


@pytest.mark.parametrize("tokens", [100, 9000])
def test_a_long_prompt_evicts_nothing_and_reads_each_absent_expert_once(layer, tokens, tmp_path):
    """The longer one takes three passes."""
    paged = Paged([layer], tmp_path, slots=3)
    paged.layers[0](*to(layer, 9, 10, 11))
    assert same_bits(paged.layers[0](*(batch := layer.batch(tokens, 4))), paged.whole[0](*batch))
    assert paged.in_ram() == [9, 10, 11] and paged.experts_read() == [EXPERTS]


def test_a_long_prompt_reads_a_layer_ahead_unless_it_uses_few_experts(layer, tmp_path):
    paged = Paged([layer] * 2, tmp_path, slots=3, ring=5)
    paged.pager.start_filling([(), ()])
    assert paged.experts_read() == [3, 3]
    x, ids, weights = layer.batch(100)
    paged.layers[0](x, ids % 2 + 7, weights)
    assert paged.experts_read() == [5, 3]
    paged.layers[0](x, ids, weights)
    assert paged.experts_read() == [14, 8]
    assert same_bits(paged.layers[1](x, ids, weights), paged.whole[1](x, ids, weights))
    assert paged.experts_read() == [14, EXPERTS]


def test_slots_are_filled_hottest_first_from_saved_scores(layer, tmp_path, monkeypatch):
    first = Paged([layer] * 2, tmp_path, slots=4)
    for index, experts in enumerate(([3] * 5 + [8] * 9 + [1] * 2, [11] * 4 + [2] * 3 + [6])):
        for expert in experts:
            first.layers[index](*to(layer, expert))
    first.pager.save_scores()
    monkeypatch.setattr(pager, "READERS", 1)
    drive, second = Drive(monkeypatch), Paged([layer] * 2, tmp_path, slots=2)
    second.pager.start_filling([(), (11,)])
    settle(second.pager)
    descriptors, size = [file.descriptor for file in second.files], second.files[0].record_bytes
    order = [(descriptors.index(descriptor), offset // size) for descriptor, offset in drive.reads]
    assert order == [(0, 8), (1, 2), (0, 3), (1, 6)]
    assert second.layers[0].on_host.filled_bytes() == 2 * second.layers[0].expert_bytes


@pytest.mark.parametrize("content", [b"", b"x" * 30, MAGIC + np.full(64, math.nan, "f").tobytes()], ids=len)
def test_damaged_scores_count_as_none(layer, content, tmp_path):
    (tmp_path / "layer-0.scores").write_bytes(content)
    assert entry.read_scores(Paged([layer], tmp_path, slots=2).files[0]).tolist() == [0] * EXPERTS


def test_a_call_whose_experts_are_present_does_not_wait_for_the_filling(layer, tmp_path, monkeypatch):
    drive, paged = Drive(monkeypatch), Paged([layer], tmp_path, slots=EXPERTS, ring=0)
    paged.layers[0](*(batch := to(layer, 10, 11)))
    drive.running.clear()
    paged.pager.start_filling([()])
    assert same_bits(paged.layers[0](*batch), paged.whole[0](*batch)) and paged.pager.is_reading()
    drive.running.set()
    assert paged.experts_read() == [EXPERTS]


@pytest.mark.parametrize("place", [0, 0.5, 1])
@pytest.mark.parametrize("nodes", [(), (0, 1)], ids=["one-node", "two"])
def test_a_damaged_expert_is_an_error_and_its_file_is_removed(layer, place, nodes, tmp_path, pretend_cores):
    paged = Paged([layer], tmp_path, slots=3, cores=Cores(((0,), (1,)), nodes=nodes))
    path, size = paged.files[0].path, paged.files[0].record_bytes
    flip_a_bit(path, PAGE_BYTES + 5 * size + int(place * (size - 1)))
    for batch in (to(layer, 4, 5), layer.batch(100)):
        with pytest.raises(RuntimeError, match=r"0.experts is damaged: expert 5 fails .* removed, and the next start"):
            paged.layers[0](*batch)
    assert not path.exists()
    assert same_bits(paged.layers[0](*to(layer, 4, 6)), paged.whole[0](*to(layer, 4, 6)))


def garbled(byte):
    def fault(buffer, count):
        ctypes.memset(buffer, byte, 64)
        return count

    return fault


@pytest.mark.parametrize(
    "faults",
    [[garbled(1)], [garbled(1), garbled(1)], [lambda *_: 0], [lambda *_: 100], [lambda *_: PAGE_BYTES + 100]],
    ids=["garbled", "twice", "nothing", "a-part-of-a-page", "short"],
)
def test_a_read_that_goes_wrong_is_repeated_and_costs_nothing(layer, faults, tmp_path, monkeypatch):
    drive, paged = Drive(monkeypatch), Paged([layer], tmp_path, slots=3)
    drive.faults = list(faults)
    assert same_bits(paged.layers[0](*to(layer, 5)), paged.whole[0](*to(layer, 5)))
    assert not drive.faults and paged.files[0].path.exists()


@pytest.mark.parametrize(
    ("faults", "message"),
    [([garbled(1), garbled(2), garbled(2)], "gives other bytes .* has been kept"), ([lambda *_: 0] * 3, "end early")],
    ids=["garbled", "nothing"],
)
def test_a_drive_that_keeps_failing_costs_a_step_but_not_the_file(layer, faults, message, tmp_path, monkeypatch):
    drive, paged = Drive(monkeypatch), Paged([layer], tmp_path, slots=3)
    drive.faults = list(faults)
    with pytest.raises(RuntimeError, match=message):
        paged.layers[0](*to(layer, 5))
    assert paged.files[0].path.exists()
    assert same_bits(paged.layers[0](*to(layer, 5)), paged.whole[0](*to(layer, 5)))


def test_two_pages_that_have_changed_places_fail_the_checksum(layer, tmp_path):
    paged = Paged([layer], tmp_path, slots=3)
    with paged.files[0].path.open("r+b") as file:
        _, first, second = (file.read(PAGE_BYTES) for _ in range(3))
        file.seek(PAGE_BYTES)
        file.write(second + first)
    with pytest.raises(RuntimeError, match="expert 0 fails its checksum"):
        paged.layers[0](*to(layer, 0))


def test_damage_that_the_filling_finds_is_reported_and_never_used(layer, tmp_path):
    paged = Paged([layer], tmp_path, slots=EXPERTS, ring=0)
    flip_a_bit(paged.files[0].path, PAGE_BYTES)
    paged.pager.start_filling([()])
    settle(paged.pager)
    assert "expert 0 fails its checksum" in paged.pager.problem()
    with pytest.raises(RuntimeError, match="expert 0 fails its checksum"):
        paged.layers[0](*to(layer, 0))


@pytest.mark.parametrize("extra", [0, 100])
def test_a_file_that_is_cut_short_in_use(layer, extra, tmp_path):
    paged = Paged([layer], tmp_path, slots=3)
    with paged.files[0].path.open("r+b") as file:
        file.truncate(PAGE_BYTES + 5 * paged.files[0].record_bytes + extra)
    with pytest.raises(RuntimeError, match=r"has been cut short.* packs that layer again"):
        paged.layers[0](*to(layer, 5))


def test_a_file_that_is_deleted_or_replaced_in_use_is_still_read(layer, tmp_path):
    paged = Paged([layer], tmp_path, slots=3)
    paged.files[0].path.unlink()
    paged.files[0].path.write_bytes(b"another")
    assert same_bits(paged.layers[0](*(batch := layer.batch(50))), paged.whole[0](*batch))


def test_a_read_that_fails_is_an_error_and_is_tried_again(layer, tmp_path, monkeypatch):
    drive, paged, batch = Drive(monkeypatch), Paged([layer], tmp_path, slots=3), layer.batch(50)
    drive.errno = errno.EIO
    with pytest.raises(RuntimeError, match=r"cannot read .*0.experts \(Input/output error\). Check the drive"):
        paged.layers[0](*batch)
    settle(paged.pager)
    drive.errno = 0
    assert same_bits(paged.layers[0](*batch), paged.whole[0](*batch)) and paged.files[0].path.exists()


def test_a_read_that_stalls_is_an_error_and_harms_nothing_when_it_ends(layer, tmp_path, monkeypatch):
    monkeypatch.setattr(pager, "PATIENCE_SECONDS", 1.0)
    drive, paged, batch = Drive(monkeypatch), Paged([layer], tmp_path, slots=3), layer.batch(50)
    drive.running.clear()
    with pytest.raises(RuntimeError, match=r"reading .*0.experts has stalled for 1 s. Check the drive"):
        paged.layers[0](*batch)
    drive.running.set()
    settle(paged.pager)
    assert same_bits(paged.layers[0](*batch), paged.whole[0](*batch))


def test_layers_can_be_freed_while_a_read_is_stuck(layer, tmp_path, monkeypatch):
    before = len(pager._stuck)
    drive, paged = Drive(monkeypatch), Paged([layer], tmp_path, slots=1)
    drive.running.clear()
    paged.pager.start_filling([()])
    once(bool, lambda: drive.reads, pause=0.002)
    del paged
    gc.collect()
    assert len(pager._stuck) == before + 1
    drive.running.set()
