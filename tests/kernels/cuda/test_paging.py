"""Experts that come from a store, beside a GPU: under graphs, streamed and swapped."""

import pytest

from moe_plugin.backends.base import Split
from moe_plugin.storage.layout import PAGE_BYTES
from moe_plugin.util.errors import PluginError
from support.oracle import TOLERANCE, random_layer, relative_error, same_bits
from support.serving.stores import Paged, flip_a_bit
from support.splits import Graph, padded_batch
from support.swapping import restless_mover


@pytest.fixture(scope="module")
def layer():
    return random_layer("int4", 12, 64, 64, bias=True)


def test_replayed_graphs_give_the_bits_of_a_layer_in_ram(layer, gpu, tmp_path):
    paged = Paged([layer] * 2, tmp_path, slots=3, backend=gpu, held=[0, 7])
    paged.pager.start_filling([[0, 7]] * 2)
    pairs = [
        [Graph(gpu, each, padded_batch(layer, 3, 4)) for each in pair]
        for pair in zip(paged.layers, paged.whole, strict=True)
    ]
    for seed in range(20):
        from_disk, whole = (graph(*padded_batch(layer, 3, 4, seed)) for graph in pairs[seed % 2])
        assert same_bits(from_disk, whole)
    assert paged.layers[0].is_pinned and paged.layers[0].usage().missed_routes and {0, 7}.isdisjoint(paged.in_ram())


@pytest.mark.parametrize("pin", ["1TiB", "0"])
def test_a_long_prompt_streams_what_is_in_ram_and_then_lets_go_of_it(layer, pin, gpu, tmp_path):
    paged = Paged([layer], tmp_path, slots=3, backend=gpu, held=[0], pin=pin)
    (run,), (x, ids, weights) = paged.layers, layer.batch(1, 3)
    run.break_even_routes = 1
    for first in (1, 4, 9):
        run(x, ids.argsort() + first, weights)
        assert paged.in_ram() == [first, first + 1, first + 2]
        before, batch = run.usage().streamed_routes, layer.batch(80, 3, seed=first)
        assert relative_error(run(*batch), layer.expected(*batch)) <= TOLERANCE["fast"]
        gpu.synchronize()
        assert run.usage().streamed_routes - before == ((batch[1] >= first) & (batch[1] < first + 3)).sum()


def test_what_is_fetched_ahead_is_held_only_while_it_is_copied(layer, gpu, tmp_path, lengthened):
    paged, (x, ids, weights) = Paged([layer] * 2, tmp_path, slots=3, backend=gpu, held=[0]), layer.batch(1, 3)
    for first in (1, 1, 2, 9):
        gpu.before_step()
        for index, run in enumerate(paged.layers):
            run(x, ids.argsort() + first, weights)  # which evicts what the last prompt streamed
            assert paged.in_ram(index) == [first, first + 1, first + 2]
        for run in paged.layers:
            run.break_even_routes, batch = 1, lengthened(*layer.batch(40, 3, seed=first))
            assert relative_error(run(*batch), layer.expected(*batch)) <= TOLERANCE["fast"]
        gpu.synchronize()


def test_no_expert_is_evicted_while_it_is_copied_to_the_gpu(layer, gpu, emulator, tmp_path, monkeypatch):
    emulator.copy_delay_us = 2000
    paged = Paged([layer], tmp_path, slots=4, backend=gpu, held=[0, 1], split=Split.ADAPTING, precision="precise")
    mover, graph = restless_mover(paged.layers, monkeypatch), Graph(gpu, paged.layers[0], layer.batch(1, 4))
    for seed in range(60):
        mover.step()
        batch = layer.batch(1, 4, seed=seed)
        assert relative_error(graph(*batch), layer.expected(*batch)) <= TOLERANCE["precise"]
    assert mover.swaps >= 5 and not mover.failures


def test_a_damaged_expert_in_a_graph_gives_nan_and_then_the_error(layer, gpu, emulator, tmp_path):
    paged = Paged([layer], tmp_path, slots=3, backend=gpu, held=[0])
    x, ids, weights = layer.batch(1, 2)
    graph = Graph(gpu, paged.layers[0], (x, ids, weights))
    flip_a_bit(paged.files[0].path, PAGE_BYTES + 5 * paged.files[0].record_bytes)
    assert graph(x, ids.argsort() + 4, weights).isnan().all()
    with pytest.raises(PluginError, match="expert 5 fails its checksum"):
        gpu.before_step()
