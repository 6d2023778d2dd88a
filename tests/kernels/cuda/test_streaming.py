"""Long prompts, whose busiest CPU experts pass through the GPU."""

import dataclasses
import math

import numpy as np
import pytest
import torch

from moe_plugin.backends.base import Options, Split
from moe_plugin.backends.cpu.selection import configure
from moe_plugin.backends.cuda import rates, workspace
from moe_plugin.backends.cuda.experts import CudaBuilder, CudaLayer
from moe_plugin.core.formats import FORMATS
from moe_plugin.tools.bench import workload
from support.devices.sanitizers import SANITIZING
from support.garbage import collect_garbage
from support.oracle import TOLERANCE, random_layer, relative_error, same_bits
from support.selection.marks import exhaustive_row
from support.splits import padded_batch, split

HELD = [0, 7]
ATTENTION_US, ACTIVATIONS_US = 35_000, 7_000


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
    experts = split(layer, HELD, 40, precision=precision)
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


@pytest.fixture(scope="module")
def other():
    return random_layer("int4", 12, 256, 256, bias=True, seed=1)


@pytest.mark.parametrize("slow", [exhaustive_row(None), "copy_delay_us", exhaustive_row("kernel_delay_us")])
def test_what_is_fetched_ahead_changes_no_bit_whether_the_guess_is_right_or_wrong(
    layer, other, slow, gpu, emulator, lengthened
):
    pair, (x, ids, weights) = [split(each, HELD, 1) for each in (layer, other)], layer.batch(30, top_k=1)
    guessed, shifted, few = (
        torch.tensor(own * 6)[:, None] for own in ([1, 2, 3, 4, 5], [2, 3, 4, 6, 8], [0, 0, 0, 0, 2])
    )
    alone = {ids: split(other, HELD, 1)(*lengthened(x, ids, weights)) for ids in (guessed, shifted, few)}
    if slow:
        setattr(emulator, slow, 2000)
    copies = []
    for ids in (guessed, guessed, shifted, few, guessed):
        gpu.before_step()
        pair[0](*lengthened(x, guessed, weights))
        before, out = emulator.copied_bytes, pair[1](*lengthened(x, ids, weights))
        copies.append((emulator.copied_bytes - before) // (pair[1].nbytes // 12))
        assert same_bits(out, alone[ids])
    assert copies == [5, 1, 3, 0, 4]


def test_no_more_is_fetched_ahead_than_the_prompts_attention_hides(layer, other, gpu, emulator, lengthened):
    first, second, (x, _, weights) = split(layer, HELD, 1), split(other, HELD, 1), layer.batch(30, top_k=1)
    short = x, torch.tensor([1, 2, 3, 4, 5] * 6)[:, None], weights
    copies = []
    for batch in (lengthened(*short), lengthened(*short), lengthened(*short, head_start=1), short):
        gpu.before_step()
        copies.append(streamed_experts(first, emulator, *batch))
        second(*batch)
    assert copies == [5, 5 + 4, 5 + 1, 5]


def test_a_layer_that_has_gone_is_not_fetched_for(layer, other, gpu, emulator, lengthened):
    first, second, batch = split(layer, HELD, 1), split(other, HELD, 1), lengthened(*layer.batch(30))
    own = streamed_experts(first, emulator, *batch)
    second(*batch)
    assert streamed_experts(first, emulator, *batch) == own + 4
    del second
    collect_garbage()
    assert streamed_experts(first, emulator, *batch) == own


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_cpus_share_of_a_narrow_batch(layer, dtype, precision, gpu):
    experts, (x, ids, weights) = split(layer, HELD, 16, precision=precision), padded_batch(layer, 80, top_k=4)
    batch = x.to(dtype), ids, weights
    expected, out = layer.expected(*batch), experts(*batch)
    usage, rounding = experts._layer.usage(), torch.finfo(dtype).eps / 2
    assert (
        usage.cpu_routes and usage.streamed_routes and relative_error(out, expected) <= TOLERANCE[precision] + rounding
    )
    assert relative_error(out, experts(batch[0].float(), ids, weights).double().numpy()) <= rounding
    assert same_bits(
        experts(*(each[:5] for each in batch)), split(layer, HELD, precision=precision)(*(each[:5] for each in batch))
    )


@pytest.mark.exhaustive
@pytest.mark.skipif(bool(SANITIZING), reason="its experts are only address space")
def test_by_the_modelled_clock_the_link_is_busy_for_most_of_a_long_prompt(gpu, emulator, monkeypatch):
    """Kimi-K2 in int4, with 8,192 tokens and 8 experts a layer on the GPU. docs/performance.md explains the times."""
    for name, value in {"SCRATCH_BYTES": 176 << 20, "LOAD_BYTES": 64 << 20, "_MAX_HAND_OFF_TOKENS": 8192}.items():
        monkeypatch.setattr(workspace, name, value)
    shape, generator = workload.SHAPES["kimi-k2"], torch.manual_seed(0)
    one = workload.random_layer(FORMATS["int4"], dataclasses.replace(shape, experts=1), generator)
    config = dataclasses.replace(configure(one, Options(threads=1)), experts=384)
    builder = CudaBuilder(
        gpu, config, Split.FIXED, workspace.Workspace(gpu, workspace.Sizes.of(config, Split.FIXED), "auto"), True, 32
    )
    monkeypatch.setattr(CudaLayer, "always_poisons", False)
    layers = [builder.build(config.allocate(range(8, 384)), config.allocate(range(8)), range(8)) for _ in range(3)]
    x, weights = torch.empty(8192, shape.width, dtype=torch.bfloat16), torch.ones(8192, 8)
    emulator.is_hollow, emulator.link_bytes_per_us, emulator.kernel_us = True, 25_000, 100
    shares = []
    for _ in range(2):  # the first chunk teaches it the layers' order
        gpu.before_step()
        for layer in layers:
            start, busy = emulator.modelled_ns, emulator.modelled_link_ns
            gpu.spend(ATTENTION_US + ACTIVATIONS_US)
            emulator.runs_next_kernels = 1  # the one that sends the routes
            layer(x, torch.rand(8192, 384).topk(8).indices, weights)
            busy, whole = emulator.modelled_link_ns - busy, emulator.modelled_ns - start
            shares.append((busy + 1000 * ACTIVATIONS_US) / whole)
            print(f"{whole / 1e6:.0f} ms: {busy / whole:.1%} for experts, and {shares[-1]:.1%} with activations")
    assert shares[4] > max(shares[1], 0.9)  # of the middle layer, which is like nearly all of a model's


def test_the_threshold_follows_the_measured_rates(layer, gpu, emulator, monkeypatch):
    monkeypatch.setattr(rates, "_MAX_TIMED_EXPERTS", 1)
    monkeypatch.setattr(gpu, "_timings", {})
    times = iter([0.004, 0.001, 0.016, 0.001])
    monkeypatch.setattr(rates, "least_seconds", lambda work: (work(), next(times))[1])
    for expected in (256, 1024):
        gpu._timings.clear()
        built = layer.experts(device="cuda", device_experts=HELD)._layer
        assert (built.break_even_routes, built.streams_above(top_k=2)) == (expected, 0.75 * expected)


def test_the_rates_are_measured_only_where_there_is_something_to_stream(layer, gpu):
    assert 0 < layer.experts(device="cuda", device_experts=HELD)._layer.break_even_routes < math.inf
    assert layer.experts(device="cuda")._layer.break_even_routes == math.inf
