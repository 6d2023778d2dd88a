"""Linear layers on the GPU against float64, and the ways in which they step down."""

from unittest import mock

import numpy as np
import pytest
import torch

from moe_plugin import Linear, Weight
from moe_plugin.backends.base import Options
from moe_plugin.backends.cuda.linear import layer as layer_module
from moe_plugin.backends.cuda.linear import timing
from moe_plugin.backends.cuda.linear.choice import LinearChooser
from moe_plugin.backends.gpu import expanded_linear
from moe_plugin.backends.native import runtime
from moe_plugin.host.cores import Cores, process_cores
from moe_plugin.util.errors import BuildError, OutOfMemoryError, PluginError
from support import formats
from support.garbage import collect_garbage
from support.oracle import TOLERANCE, random_dense, relative_error, same_bits

MIXED = ("q4_k", "bf16", "q6_k", "q4_k")
ROWS = (70, 5, 33, 16)
THROUGH_TORCH = 65  # tokens


@pytest.fixture
def chooser(gpu, monkeypatch):
    """Nothing has been checked or timed yet, and no setting forces a way."""
    monkeypatch.setattr(gpu, "_linears", LinearChooser(gpu))
    monkeypatch.delenv("MOE_PLUGIN_DENSE_KERNEL")


def assert_each_part_is_right(dense, linear, x, precision="fast"):
    out = linear(x)
    expected = dense.expected(x)
    bounds = np.cumsum([sample.values.shape[1] for sample in dense.samples])
    for columns in np.split(np.arange(bounds[-1]), bounds[:-1]):
        assert relative_error(out[:, columns], expected[:, columns]) <= TOLERANCE[precision]


@pytest.mark.parametrize("case", formats.TABLE)
def test_every_way_agrees_with_float64(case, gpu, exhaustive):
    dense = random_dense([case], [40], 512, bias=True)
    for precision in TOLERANCE if exhaustive else ["fast"]:
        linear = dense.linear(device="cuda", precision=precision)
        assert linear.kernel == f"{dense.samples[0].format}/{gpu.label}/{precision}"
        assert linear._layer.most_tokens == THROUGH_TORCH - 1
        for tokens in (3, 18, THROUGH_TORCH):
            assert dense.error(linear, dense.inputs(tokens)) <= TOLERANCE[precision]
    ids = torch.tensor([39, 0, 17, 17, 6])
    assert relative_error(linear._layer.rows(ids.to(gpu.device), torch.float32).cpu(), dense.matrix[ids]) <= 1e-6


@pytest.mark.parametrize("tokens", [1, 11, 43, THROUGH_TORCH])
def test_parts_of_mixed_formats_lie_side_by_side(tokens, gpu, monkeypatch):
    monkeypatch.setattr(layer_module, "SLAB_BYTES", 0)  # so that slabs begin within tiles and parts
    dense = random_dense(MIXED * 2, ROWS * 2, 256, bias=True)
    del dense.samples[3].extras["bias"]
    linear = dense.linear(device="cuda", precision="precise")
    assert linear.kernel.startswith("q4_k+bf16+q6_k/")
    assert_each_part_is_right(dense, linear, dense.inputs(tokens), "precise")


def test_rows_are_looked_up_in_any_part(gpu):
    dense = random_dense(MIXED, ROWS, 256)
    ids = torch.randperm(sum(ROWS), generator=torch.manual_seed(0))
    rows = dense.linear(device="cuda")._layer.rows(ids.to(gpu.device), torch.float32)
    assert relative_error(rows.cpu(), dense.matrix[ids]) <= 1e-6


def test_many_parts_take_one_launch_for_each_format_and_allocate_nothing(emulator):
    dense = random_dense(["q4_k", "q6_k"] * 16, [16] * 32, 256)
    linear = dense.linear(device="cuda")
    before = emulator.kernels, emulator.allocations
    assert_each_part_is_right(dense, linear, dense.inputs(1))
    assert (emulator.kernels - 3, emulator.allocations) == before


@pytest.mark.parametrize(("case", "rows", "columns"), [("fp8-1x32", 77, 203), ("bf16", 1, 1), ("int4", 20, 4160)])
def test_ragged_and_wide_matrices(case, rows, columns, gpu, monkeypatch):
    monkeypatch.setattr("moe_plugin.backends.checks.matrix.MAX_WIDTH", 256)
    dense = random_dense([case], [rows], columns)
    linear = dense.linear(device="cuda")
    for tokens in (2, 17, THROUGH_TORCH):
        assert dense.error(linear, dense.inputs(tokens)) <= TOLERANCE["fast"]
    looked_up = linear._layer.rows(torch.arange(rows, device=gpu.device), torch.float32).cpu()
    assert looked_up.is_contiguous() and relative_error(looked_up, dense.matrix) <= 1e-6


@pytest.mark.exhaustive
def test_more_tiles_than_a_grid_is_high(gpu):
    dense = random_dense(["bf16"], [16 * 65535 + 40], 8)
    x = dense.inputs(1)
    assert relative_error(dense.linear(device="cuda")(x)[:, -80:], dense.expected(x)[:, -80:]) <= TOLERANCE["precise"]


def test_slices_on_numa_nodes_change_no_bit(gpu):
    dense = random_dense(MIXED, ROWS, 256, bias=True)
    x = dense.inputs(2).to(gpu.device)
    try:
        sliced = gpu.build_linear(dense.weights(), Options(cores=Cores(((0,), (1,), (2,)), nodes=(0, 0, 1))))
    finally:
        runtime.on_cores(process_cores())
    assert same_bits(sliced(x).cpu(), dense.linear(device="cuda")(x).cpu())


def test_a_token_of_a_small_batch_depends_on_no_other(gpu):
    dense = random_dense(MIXED, [16] * 4, 512)
    linear = dense.linear(device="cuda")
    x = dense.inputs(16)
    x[1, 7] = torch.nan
    together = linear(x)
    assert together[1].isnan().all()
    for tokens in (slice(0, 1), slice(9, 10), slice(2, 13)):
        assert same_bits(linear(x[tokens]), together[tokens])
    larger = linear(torch.cat([x, x[2:5]]))
    assert larger.isnan().any(dim=1).nonzero().tolist() == [[1]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_inputs_of_any_type_shape_and_strides(dtype, gpu):
    dense = random_dense(["int4"], [50], 64, bias=True)
    linear = dense.linear(device="cuda")
    x = dense.inputs(6).to(dtype)
    expected = linear(x.float()).to(dtype)
    assert same_bits(linear(x), expected)
    assert same_bits(linear(x.T.contiguous().T), expected)
    assert same_bits(linear(x.view(2, 3, 64)), expected.view(2, 3, 50))
    assert linear(x[:0]).shape == (0, 50)
    prompt = dense.inputs(THROUGH_TORCH).to(dtype)
    out = linear(prompt.clone().requires_grad_()).detach()
    assert out.dtype == dtype and relative_error(out, dense.expected(prompt)) <= TOLERANCE["fast"]


@pytest.mark.parametrize("case", ["q4_k", "q6_k"])
def test_it_stays_packed_in_a_torch_buffer(case, gpu):
    dense = random_dense([case], [256], 256)
    (sample,) = dense.samples
    assert gpu.keeps_packed([sample.weight(data=sample.arguments["data"].to("meta"))], Options())
    linear = dense.linear(device="cuda")
    assert linear.nbytes == dict(linear._layer.named_buffers())["packed"].nbytes
    assert 1 <= linear.nbytes / sample.source_bytes <= 1.05 and not linear._layer.state_dict()


def captured(gpu, call):
    """Returns the call's output and what replays it."""
    outputs = []
    replay = gpu.capture(lambda: outputs.append(call()))
    return outputs[0], replay


@pytest.mark.parametrize("tokens", [2, 20])
def test_a_graph_replays_it(tokens, gpu):
    dense = random_dense(MIXED, ROWS, 256, bias=True)
    linear = dense.linear(device="cuda")
    x = torch.zeros(tokens, 256, device=gpu.device)
    out, replay = captured(gpu, lambda: linear(x))
    for inputs in dense.inputs(2 * tokens).split(tokens):
        x.copy_(inputs)
        replay()
        assert same_bits(out.cpu(), linear(inputs))
    with pytest.raises(PluginError, match="while a CUDA graph is being captured"):
        gpu.capture(lambda: gpu.build_linear(dense.weights(), Options()))


@pytest.mark.parametrize(
    ("case", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16), ("q6_k", torch.bfloat16)]
)
def test_a_graph_reads_an_embedding_in_ram(case, dtype, gpu):
    dense = random_dense([case], [50], 256)
    dense.samples[0].extras.clear()
    embedding = gpu.build_linear(dense.weights(), Options(), in_ram=True)
    assert embedding.packed is None
    ids = torch.zeros(10, dtype=torch.int32, device=gpu.device)[::2]
    out, replay = captured(gpu, lambda: embedding.rows(ids, dtype))
    ids.copy_(torch.tensor([49, -1, 3, 50, 22]))
    replay()
    assert torch.equal(out[::2].cpu(), torch.from_numpy(dense.matrix[[49, 3, 22]]).float().to(dtype))
    assert out[1::2].isnan().all()


def test_an_embedding_is_pinned_while_it_lives_or_else_takes_vram(gpu, emulator, log):
    dense = random_dense(["bf16"], [50], 256)
    before = emulator.pinned_bytes
    embedding = gpu.build_linear(dense.weights(), Options(), in_ram=True)
    assert emulator.pinned_bytes - before == embedding.nbytes
    del embedding
    assert emulator.pinned_bytes == before
    emulator.pin_limit = 0
    embedding = gpu.build_linear(dense.weights(), Options(), in_ram=True)
    assert "of VRAM, since the system refused" in log.text
    assert relative_error(embedding.rows(torch.arange(50), torch.float32), dense.matrix) <= 1e-6


def test_one_compiled_graph_serves_every_layer_batch_size_and_way(gpu, monkeypatch):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def model(layer, ids):
        return layer(layer.rows(ids, torch.float32)) + 1

    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for seed, (setting, tokens) in enumerate([("packed", 3), ("packed", THROUGH_TORCH), ("torch", 7), ("expanded", 4)]):
        monkeypatch.setenv("MOE_PLUGIN_DENSE_KERNEL", setting)
        layer = random_dense(["int4"], [48], 64, seed=seed).linear(device="cuda")._layer
        ids = torch.arange(tokens, device=gpu.device) % 48
        assert same_bits(compiled(layer, ids).cpu(), model(layer, ids).cpu())
    assert len({graph.code for graph in graphs}) == 1


def test_the_ops_refuse_a_freed_layer_and_unsuitable_tensors(gpu):
    layer = random_dense(["int4"] * 2, [16, 32], 64).linear(device="cuda")._layer
    handle = layer.handle
    x = torch.zeros(1, 64, device=gpu.device)
    ids = torch.zeros(1, dtype=torch.int64, device=gpu.device)
    ops = torch.ops.moe_plugin_device
    for inputs, outputs in ((x[:, :32], 48), (x[0], 48), (x.double(), 48), (x, 16)):
        with pytest.raises(ValueError, match="unsuitable tensors"):
            ops.linear(inputs, handle, outputs)
    with pytest.raises(ValueError, match="unsuitable tensors"):
        layer.rows(ids.float(), torch.float32)
    del layer
    collect_garbage()
    with pytest.raises(RuntimeError, match="have been freed"):
        ops.linear(x, handle, 48)


def test_bad_devices_settings_and_a_full_gpu_are_named(gpu, monkeypatch):
    weight = Weight("bf16", torch.zeros(1, 4, 8, dtype=torch.bfloat16))
    with pytest.raises(ValueError, match=r"device: expected .*cuda:N.*, got 'vulkan'"):
        Linear(weight, device="vulkan")
    is_full = mock.patch.object(gpu, "build_linear", side_effect=torch.OutOfMemoryError)
    with is_full, pytest.raises(OutOfMemoryError, match="Free some of its memory, or pass device='cpu'"):
        Linear(weight, device="cuda")
    monkeypatch.setenv("MOE_PLUGIN_DENSE_KERNEL", "fast")
    with pytest.raises(ValueError, match="MOE_PLUGIN_DENSE_KERNEL: expected"):
        Linear(weight, device="cuda")


def test_if_nothing_compiles_the_weights_are_expanded_in_bands(gpu, chooser, monkeypatch, log):
    monkeypatch.setattr(gpu, "libraries", mock.Mock(side_effect=BuildError("there is no nvcc")))
    monkeypatch.setattr(expanded_linear, "_BAND_WEIGHTS", 7 * 256)
    dense = random_dense(["q4_k", "fp8", "q4_k"], [20, 150, 9], 256, bias=True)
    linear = dense.linear(device="cuda")
    assert linear.kernel == "bfloat16/torch"
    assert linear.nbytes == 2 * 179 * 257 and not gpu.keeps_packed(dense.weights(), Options())
    assert log.text.count("are expanded, which takes more VRAM, since there is no nvcc") == 1
    assert_each_part_is_right(dense, linear, dense.inputs(3))
    ids = torch.arange(179, device=gpu.device)
    assert relative_error(linear._layer.rows(ids, torch.float32).cpu(), dense.matrix) <= 2**-8


def test_if_a_product_cannot_be_launched_torch_multiplies(gpu, emulator, chooser, monkeypatch, log):
    refusal = mock.Mock(side_effect=PluginError("too many resources"))
    monkeypatch.setattr(gpu.runtime, "moe_cuda_linear", refusal)
    dense = random_dense(["q4_k"], [20], 256)
    linear = dense.linear(device="cuda")
    assert linear.kernel == "q4_k/sm_80+torch/fast" and "to multiply in every batch" in log.text
    assert dense.error(linear, dense.inputs(1)) <= TOLERANCE["fast"]


@pytest.mark.parametrize(
    ("seconds", "most_tokens", "logged"),
    [
        (
            [3, 1, 1, 2, 1, 2, 3, 2],
            64,
            "decode 3.0 times as fast as expanded ones, and torch multiplies batches above 64",
        ),
        ([3, 1, 2, 1], 16, "batches above 16"),
        ([1, 2, 2, 1], None, "are expanded, which takes more VRAM, since packed they ran 0.50 times as fast"),
    ],
)
def test_the_timing_decides_once_for_a_format(seconds, most_tokens, logged, gpu, chooser, monkeypatch, log):
    """The made-up times are those of 16 bits and of our kernel for one token, and then ours and torch's in turn."""
    monkeypatch.setattr(timing, "PART_SHAPE", (16, 256))
    monkeypatch.setattr(timing, "PARTS", 2)
    monkeypatch.setattr(timing, "_CALLS", 1)
    monkeypatch.setattr(timing.rates, "least_seconds", lambda work: work() or left.pop(0))
    left = list(seconds)
    for rows in (20, 40):
        dense = random_dense(["q4_k"], [rows], 256)
        linear = dense.linear(device="cuda")
        assert getattr(linear._layer, "most_tokens", None) == most_tokens
        assert dense.error(linear, dense.inputs(2)) <= TOLERANCE["fast"]
    assert not left and log.text.count(logged) == 1
