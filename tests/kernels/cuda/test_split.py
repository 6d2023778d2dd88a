"""Experts on both sides, and under graphs."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moe_plugin.backends.base import Split
from moe_plugin.host import cores
from moe_plugin.util.errors import PluginError
from support.devices.sanitizers import SANITIZING
from support.garbage import collect_garbage
from support.oracle import TOLERANCE, random_layer, relative_error, same_bits
from support.splits import Graph, padded_batch, split

PLACEMENTS = {"gpu": None, "hybrid": [4, 1], "cpu": []}
placements = pytest.mark.parametrize("held", PLACEMENTS.values(), ids=PLACEMENTS)


@pytest.fixture(scope="module")
def layer():
    return random_layer("int4", 6, 96, 64, bias=True)


@pytest.mark.parametrize("tokens", [1, 16, 17, 129, 201])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_two_shares_are_added_in_fp32_and_rounded_once(layer, tokens, dtype, gpu, precision):
    x, ids, weights = padded_batch(layer, tokens, top_k=3)
    x, on_gpu = x.to(dtype), (ids == 1) | (ids == 4)
    actual = split(layer, [4, 1], precision=precision)(x, ids, weights)
    assert relative_error(actual, layer.expected(x, ids, weights)) <= TOLERANCE[precision]
    gpu_share = layer.experts(device="cuda", precision=precision)(x.float(), ids.where(on_gpu, -1), weights)
    cpu_share = layer.experts(precision=precision)(x.float(), ids.where(~on_gpu, -1), weights)
    assert same_bits(actual, (gpu_share + cpu_share).to(dtype))


def test_what_a_split_layer_says_of_itself(layer, gpu):
    on_cpu, experts = layer.experts(), split(layer, torch.tensor([4, 1]))
    assert experts.kernel == f"int4/sm_{gpu.compute_capability}+{on_cpu.kernel.split('/')[1]}/fast"
    assert (experts.nbytes, experts._layer.device_bytes) == (on_cpu.nbytes, on_cpu.nbytes / 3)


@placements
def test_graphs_of_every_size_replay_with_new_inputs_and_new_padding(layer, held, gpu):
    """Streaming would wait for the routes, so a graph must do without it."""
    experts, unstreamed = split(layer, held, break_even_routes=1), split(layer, held)
    graphs = {tokens: Graph(gpu, experts, layer.batch(tokens)) for tokens in (210, 24, 16, 4, 1)}
    for seed in (1, 2, 3):
        for tokens, graph in graphs.items():
            batch = padded_batch(layer, tokens, seed=seed)
            assert same_bits(out := graph(*batch), unstreamed(*batch))
            assert relative_error(out, layer.expected(*batch)) <= TOLERANCE["fast"]


def test_one_graph_holds_many_layers(gpu):
    layers = [random_layer("int4", 6, 96, 64, seed=seed) for seed in range(3)]
    stack = [split(layer, held) for layer, held in zip(layers, PLACEMENTS.values(), strict=True)]
    kept = []

    def model(x, ids, weights):
        for experts in stack * 2:
            kept.append(x := experts(x, ids, weights))
        return x

    graph = Graph(gpu, model, layers[0].batch(5))
    for seed in (1, 2, 3):
        batch = padded_batch(layers[0], 5, seed=seed)
        assert same_bits(out := graph(*batch), model(*batch)) and out.isfinite().all() and out.any()


@placements
def test_a_speculated_token_gets_the_bits_that_it_would_alone(layer, held, gpu):
    experts, batch = split(layer, held), padded_batch(layer, 16)
    together = Graph(gpu, experts, batch)(*batch)
    assert all(same_bits(experts(*(tensor[row, None] for tensor in batch))[0], together[row]) for row in range(16))


@placements
def test_padding_is_never_routed_and_the_callers_tensors_are_left_alone(layer, held, gpu):
    batch = padded_batch(layer, 40)
    batch[1][1, 0], batch[2][1, 0] = 2**32 + 1, math.nan
    on_device = [tensor.to(gpu.device, copy=True) for tensor in batch]
    out = split(layer, held, break_even_routes=2)(*on_device).cpu()
    assert relative_error(out, layer.expected(*batch)) <= TOLERANCE["fast"]
    assert same_bits(out[batch[1][:, 1] < 0], torch.zeros(13, 96))
    assert all(same_bits(tensor.cpu(), before) for tensor, before in zip(on_device, batch, strict=True))


def test_experts_that_are_sliced_over_numa_nodes_give_the_same_bits(gpu, pretend_cores):
    layer = random_layer("fp8", 6, 203, 177, bias=True)
    batches, whole = [layer.batch(3), layer.batch(40)], split(layer, [4, 1], 2, threads=5)
    expected = [whole(*batch) for batch in batches]
    pretend_cores(cores.Cores(tuple((2000 + n,) for n in range(5)), nodes=(0, 0, 1, 2, 2)))
    sliced = split(layer, [4, 1], 2, threads=5)
    assert sliced.nbytes > whole.nbytes
    assert all(same_bits(sliced(*batch), out) for batch, out in zip(batches, expected, strict=True))


def test_calls_from_several_threads_share_the_workspace_safely(layer, gpu):
    stack = [split(layer, [index], break_even_routes=2) for index in range(3)]

    def work(index):
        batch = layer.batch(1 + 9 * index, seed=index)
        first = stack[index](*batch)
        return layer.error(stack[index], *batch) < 2e-2 and all(
            same_bits(stack[index](*batch), first) for _ in range(20)
        )

    with ThreadPoolExecutor(3) as executor:
        assert all(executor.map(work, range(3)))


def test_layers_of_two_shapes_share_one_scratch_which_grows_without_moving_under_a_graph(layer, gpu, emulator):
    wide = random_layer("int4", 6, 128, 96)
    small_bytes, _ = gpu.planned_bytes((64, 96), 0, 0, Split.NONE)
    wide_bytes, _ = gpu.planned_bytes((96, 128), 0, 0, Split.NONE)
    for first, second in ((layer, wide), (wide, layer)):
        start = emulator.device_bytes
        pair = [split(first, None), split(second, None)]
        buffers = emulator.device_bytes - start - pair[0].nbytes - pair[1].nbytes
        assert buffers == pytest.approx(wide_bytes, abs=small_bytes / 10)
        del pair

    small_experts = split(layer, [1])
    early_graph = Graph(gpu, small_experts, layer.batch(20))
    before_growing = emulator.device_bytes
    wide_experts = split(wide, None)
    assert emulator.device_bytes - before_growing >= wide_bytes  # so the graph's buffer has not been freed
    graphs = [(layer, early_graph), (wide, Graph(gpu, wide_experts, wide.batch(20)))]
    graphs.append((layer, Graph(gpu, small_experts, layer.batch(20))))
    for seed in (1, 2):
        for model, graph in graphs:
            assert model.error(graph, *model.batch(20, seed=seed)) <= TOLERANCE["fast"]


@pytest.mark.parametrize("is_ordered", [True, pytest.param(False, id="negative control")])
def test_layers_of_two_shapes_take_turns_with_the_scratch_on_two_streams(is_ordered, layer, gpu, emulator):
    if SANITIZING and not is_ordered:
        pytest.skip("it is a race")
    models = [layer, random_layer("int4", 6, 128, 96)]
    pair = [split(model, None) for model in models]
    batches = [model.batch(20) for model in models]
    expected = [experts(*batch) for experts, batch in zip(pair, batches, strict=True)]
    both_enqueued = threading.Barrier(2)

    def work(experts, batch):
        with gpu.asynchronous():
            outputs = [experts(*batch) for _ in range(5)]
            both_enqueued.wait()
        return outputs

    emulator.ignores_events = not is_ordered
    emulator.kernel_delay_us = 1000
    emulator.is_paused = True
    with ThreadPoolExecutor(2) as executor:
        results = list(executor.map(work, pair, batches))
    are_right = [same_bits(out, right) for outputs, right in zip(results, expected, strict=True) for out in outputs]
    assert all(are_right) == is_ordered


def test_a_layer_that_is_collected_during_a_capture_does_not_ruin_it(layer, gpu):
    experts, doomed, batch = split(layer, [1]), [split(layer, [2])], layer.batch(3)
    collect_garbage()  # the graphs of earlier tests, which torch cannot destroy during a capture

    def model(*inputs):
        doomed.clear()
        collect_garbage()
        return experts(*inputs)

    assert same_bits(Graph(gpu, model, batch)(*batch), experts(*batch))


def test_experts_cannot_be_built_during_a_capture(layer, gpu):
    with pytest.raises(PluginError, match="Build them first"):
        gpu.capture(lambda: split(layer, [1]))


def test_under_torch_compile(layer, gpu):
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def block(experts, x, ids, weights):
        return experts(2 * x, ids, weights) / 2

    for held, tokens in (([1], 5), ([2, 3], 23)):
        experts, (x, ids, weights) = split(layer, held), (tensor.to(gpu.device) for tensor in layer.batch(tokens))
        assert same_bits(block(experts, x, ids, weights), experts(2 * x, ids, weights) / 2)


def test_building_does_not_depend_on_torchs_defaults(gpu):
    layer = random_layer("int4-zero", 3, 64, 160, bias=True)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"), torch.inference_mode():
            experts = split(layer, [1])
    finally:
        torch.set_default_dtype(torch.float32)
    assert layer.error(experts, *layer.batch(5)) <= TOLERANCE["fast"]


def test_top_k_has_a_limit(layer, gpu):
    experts, (x, ids, weights) = split(layer, [1]), layer.batch(2, top_k=1)
    assert layer.error(experts, x, ids.expand(2, 1024), weights.expand(2, 1024)) <= TOLERANCE["fast"]
    with pytest.raises(ValueError, match="at most 1024 routes"):
        experts(x, ids.expand(2, 1025), weights.expand(2, 1025))
