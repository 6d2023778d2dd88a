"""Dense layers against float64, and the contracts that they share with experts."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_plugin import Linear, Weight
from moe_plugin.backends.base import Options
from moe_plugin.backends.cpu.linear import CpuLinear
from moe_plugin.backends.cpu.selection import tier_for_linear
from moe_plugin.backends.native import runtime
from moe_plugin.host.cores import Cores, process_cores
from support import formats
from support.oracle import TOLERANCE, random_dense, random_layer, relative_error, same_bits

MIXED = ("int4", "bf16", "int4", "mxfp4")


@pytest.mark.parametrize("case", formats.TABLE)
def test_decode_and_prefill_agree_with_float64(case, isa, precision):
    dense = random_dense([case], [144], 512)
    linear = dense.linear(precision=precision, isa=isa)
    assert linear.kernel == f"{dense.samples[0].format}/{isa}/{precision}"
    x = dense.inputs(40)
    assert dense.error(linear, x) <= TOLERANCE[precision]
    together = linear(x[:16])
    assert relative_error(together, dense.expected(x[:16])) <= TOLERANCE[precision]
    for tokens in (1, 2, 5, 13):
        assert same_bits(linear(x[:tokens]), together[:tokens])


@pytest.mark.parametrize("case", formats.TABLE)
def test_rows_are_looked_up_as_an_embedding_needs(case, isa):
    dense = random_dense([case, "bf16"], [40, 5], 512)
    layer = dense.linear(isa=isa)._layer
    ids = torch.tensor([44, 0, 39, 17, 40, 17, 8])
    expected = dense.expected(torch.eye(512)).T[ids.numpy()]
    assert relative_error(layer.rows(ids, torch.float32), expected) <= 1e-6
    assert same_bits(layer.rows(ids.int(), torch.bfloat16), layer.rows(ids, torch.float32).bfloat16())
    for missing in (-1, 45):
        with pytest.raises(IndexError, match=f"45 tokens has no token {missing}"):
            layer.rows(torch.tensor([3, missing]), torch.float32)


@pytest.mark.parametrize("tokens", [1, 97, 770])
def test_parts_of_mixed_formats_lie_side_by_side(tokens, isa, precision):
    dense = random_dense(MIXED, [70, 5, 33, 16], 96, bias=True)
    linear = dense.linear(precision=precision, isa=isa)
    assert linear.kernel.startswith("int4+bf16+mxfp4/")
    x = dense.inputs(tokens)
    out = linear(x)
    expected = dense.expected(x)
    for columns in np.split(np.arange(124), [70, 75, 108]):
        assert relative_error(out[:, columns], expected[:, columns]) <= TOLERANCE[precision]


@given(case=st.sampled_from(["bf16", "fp8", "int4", "int8", "q4_k", "q6_k"]), data=st.data())
def test_any_shape_and_number_of_threads(case, data):
    unit = formats.unit(case)
    columns = unit * data.draw(st.integers(-(-8 // unit), max(3, 150 // unit)))
    rows = data.draw(st.lists(st.integers(1, 300), min_size=1, max_size=3))
    dense = random_dense([case] * len(rows), rows, columns, bias=data.draw(st.booleans()))
    x = dense.inputs(data.draw(st.integers(4, 20)))
    out = dense.linear(precision="precise", threads=data.draw(st.integers(2, 5)))(x)
    assert relative_error(out, dense.expected(x)) <= TOLERANCE["precise"]
    assert same_bits(out, dense.linear(precision="precise", threads=1)(x))


def test_slices_on_numa_nodes_change_no_bit():
    dense = random_dense(MIXED, [200, 5, 33, 64], 96, bias=True)
    x = dense.inputs(9)
    expected = dense.linear()(x)
    cores = Cores(((0,), (1,), (2,)), nodes=(0, 0, 1))
    try:
        options = Options(cores=cores)
        sliced = CpuLinear(dense.weights(), tier_for_linear(dense.weights(), options), options)
        assert same_bits(sliced(x), expected)
    finally:
        runtime.on_cores(process_cores())


@pytest.mark.parametrize("size", [30, 300])
def test_outliers_that_the_weights_ignore(size, isa):
    dense = random_dense(["int8"], [64], 1024)
    (sample,) = dense.samples
    sample.arguments["data"][:, :, 5::32] = 0
    sample.values[:, :, 5::32] = 0
    x = dense.inputs(8)
    x[:, 5::32] = size
    assert dense.error(dense.linear(isa=isa), x) <= 2.5e-2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_inputs_of_any_type_shape_and_strides(dtype):
    dense = random_dense(["int4"], [50], 64)
    linear = dense.linear()
    x = dense.inputs(6).to(dtype)
    before = x.clone()
    expected = linear(x.float()).to(dtype)
    assert same_bits(linear(x), expected) and same_bits(x, before)
    assert same_bits(linear(x.T.contiguous().T), expected)
    assert same_bits(linear(x.view(2, 3, 64)), expected.view(2, 3, 50))
    assert same_bits(linear(x[0]), expected[0])
    assert linear(x[:0]).shape == (0, 50) and linear(x[:0, None]).shape == (0, 1, 50)


def test_a_token_that_is_not_finite_shows_and_spoils_no_other():
    dense = random_dense(MIXED, [16] * 4, 64)
    linear = dense.linear()
    x = dense.inputs(3)
    expected = linear(x)
    x[1, 7] = torch.nan
    out = linear(x)
    assert out[1].isnan().all() and same_bits(out[::2], expected[::2])


@pytest.mark.parametrize("case", ["int4", "q4_k", "q6_k", "q8_0"])
def test_it_stays_packed_and_needs_the_callers_tensors_no_more(case):
    dense = random_dense([case], [256], 1024)
    linear = dense.linear()
    assert 1 <= linear.nbytes / dense.samples[0].source_bytes <= 1.05
    dense.samples[0].arguments["data"].zero_()
    assert dense.error(linear, dense.inputs(3)) <= TOLERANCE["fast"]


def test_it_takes_turns_with_experts_from_several_threads():
    dense = random_dense(["int4"], [300], 256)
    layer = random_layer("int4")
    linear = dense.linear()
    experts = layer.experts()
    calls = [lambda: linear(dense.inputs(20)), lambda: experts(*layer.batch(20))]
    expected = [call() for call in calls]
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda call: call(), calls * 20))
    assert all(map(same_bits, results, expected * 20))


def test_one_compiled_graph_serves_every_layer_and_batch_size():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda linear, x: linear(x) + 1, backend=backend, fullgraph=True, dynamic=True)
    for seed, tokens in enumerate((3, 7)):
        dense = random_dense(["int4"], [48], 64, seed=seed)
        linear = dense.linear()
        x = dense.inputs(tokens)
        assert same_bits(compiled(linear, x), linear(x) + 1)
    assert len(graphs) == 1


def test_the_op_refuses_a_freed_layer_and_wrong_sizes():
    linear = random_dense(["int4"], [48], 64).linear()
    handle = linear._layer.handle
    for columns, outputs in ((32, 48), (64, 16)):
        with pytest.raises((RuntimeError, ValueError), match="unsuitable tensors"):
            torch.ops.moe_plugin.linear(torch.zeros(1, columns), handle, outputs)
    del linear
    gc.collect()
    with pytest.raises(RuntimeError, match="has been freed"):
        torch.ops.moe_plugin.linear(torch.zeros(1, 64), handle, 48)


def plain(*shape, device="cpu"):
    return Weight("bf16", torch.zeros(shape, dtype=torch.bfloat16, device=device))


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: Linear(torch.zeros(4, 4)), TypeError, "weight: expected a moe_plugin.Weight, got Tensor"),
        (lambda: Linear([]), ValueError, "weight: expected at least one"),
        (lambda: Linear(plain(2, 4, 8)), ValueError, r"weight: .* \[1, N, 8\] once unpacked, got \[2, 4, 8\]"),
        (lambda: Linear([plain(1, 4, 8), plain(1, 4, 9)]), ValueError, r"weight\[1\]: .* \[1, N, 8\]"),
        (lambda: Linear(plain(1, 4, 8, device="meta")), ValueError, "weight: expected tensors with data"),
        (lambda: Linear(plain(1, 4, 8), threads=0), ValueError, "threads: expected"),
        (lambda: Linear(plain(1, 4, 8))(torch.zeros(2, 9)), ValueError, r"x: .* \[\.\.\., 8\], got \[2, 9\]"),
        (lambda: Linear(plain(1, 4, 8))(torch.zeros(2, 8).double()), TypeError, "x: expected"),
        (lambda: pickle.dumps(copy.deepcopy(Linear(plain(1, 4, 8)))), TypeError, "cannot be pickled"),
    ],
)
def test_bad_arguments_are_named(make, error, text):
    with pytest.raises(error, match=text):
        make()
