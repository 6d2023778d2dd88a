"""Long prompts, whose busiest CPU experts pass through the GPU."""

import math

import numpy as np
import pytest
import torch

from moe_plugin.backends.cuda import rates
from support.oracle import TOLERANCE, random_layer, relative_error, same_bits
from support.splits import padded_batch, split

HELD = [0, 7]


@pytest.fixture(scope="module")
def layer():
    """A buffer holds two of these experts."""
    return random_layer("int4", 12, 256, 256, bias=True)


def streamed_experts(experts, emulator, *batch):
    before = emulator.copied_bytes
    experts(*batch)
    return (emulator.copied_bytes - before) // (experts.nbytes // 12)


@pytest.mark.parametrize("offset", [-1, 0, 1])
def test_around_the_threshold(layer, offset, gpu, precision):
    experts = split(layer, HELD, 10, precision=precision)
    assert experts._layer.streams_above(top_k=2) == 30
    batch = layer.batch(30 + offset)
    assert layer.error(experts, *batch) <= TOLERANCE[precision]
    assert same_bits(experts(*batch), split(layer, HELD, precision=precision)(*batch)) == (offset <= 0)


@pytest.mark.parametrize(("tokens", "top_k"), [(40, 1), (200, 4), (201, 2), (170, 12)])
@pytest.mark.parametrize("held", [HELD, []])
def test_many_loads_passes_and_parts(layer, tokens, top_k, held, gpu):
    experts, batch = split(layer, held, 1), padded_batch(layer, tokens, top_k)
    assert relative_error(out := experts(*batch), layer.expected(*batch)) <= TOLERANCE["fast"]
    assert same_bits(experts(*batch), out)


@pytest.mark.parametrize("name", ["silu", "swiglu_oai"])
def test_the_cpu_the_gpu_and_streaming_clamp_alike(name, gpu):
    layer = random_layer("int4", activation=name, parameters={"limit": 7})
    x, ids, weights = layer.batch(24)
    outputs = [split(layer, *way, precision="precise")(8 * x, ids, weights) for way in (([],), (None,), ([], 0.5))]
    assert all(relative_error(out, layer.expected(8 * x, ids, weights)) <= TOLERANCE["precise"] for out in outputs)
    layer.parameters = {"limit": np.inf}
    assert all(relative_error(out, layer.expected(8 * x, ids, weights)) > 0.3 for out in outputs)


def test_only_experts_in_use_are_copied_and_the_cpu_keeps_those_with_few_tokens(layer, emulator):
    experts, (x, _, weights) = split(layer, HELD, 8), layer.batch(100, top_k=1)
    ids = torch.tensor([3] * 40 + [9] * 30 + [0] * 24 + [1, 2, 2, 4, 5, 5])[:, None]
    assert streamed_experts(experts, emulator, x, ids, weights) == 2
    out, unstreamed = experts(x, ids, weights), split(layer, HELD)(x, ids, weights)
    assert same_bits(out[70:], unstreamed[70:])
    assert same_bits(out[:70], layer.experts(device="cuda")(x, ids, weights)[:70])
    assert streamed_experts(experts, emulator, x, torch.full_like(ids, -1), weights) == 0


@pytest.mark.parametrize("slow", ["copy_delay_us", "kernel_delay_us"])
def test_copies_and_kernels_wait_for_each_other(layer, slow, emulator):
    experts, batch = split(layer, HELD, 1), layer.batch(60)
    expected, allocations = experts(*batch), emulator.allocations
    setattr(emulator, slow, 10_000)
    assert same_bits(experts(*batch), expected)
    assert streamed_experts(experts, emulator, *batch) >= 8 and emulator.allocations == allocations


def test_the_threshold_follows_the_measured_rates(layer, gpu, emulator, monkeypatch):
    monkeypatch.setattr(rates, "_MAX_TIMED_EXPERTS", 1)
    monkeypatch.setattr(gpu, "_timings", {})
    times = iter([0.004, 0.001, 0.016, 0.001])
    monkeypatch.setattr(rates.timeit, "repeat", lambda work, **_: [(work(), next(times))[1]])
    for expected in (256, 1024):
        gpu._timings.clear()
        built = layer.experts(device="cuda", device_experts=HELD)._layer
        assert (built.break_even_routes, built.streams_above(top_k=2)) == (expected, 3 * expected)


def test_the_rates_are_measured_only_where_there_is_something_to_stream(layer, gpu):
    assert 0 < layer.experts(device="cuda", device_experts=HELD)._layer.break_even_routes < math.inf
    assert layer.experts(device="cuda")._layer.break_even_routes == math.inf
