"""The contracts of docs/api.md, other than accuracy."""

import ctypes
import gc
import math
import mmap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_plugin import Experts, unpack_routes
from moe_plugin.core.routes import localize
from support import formats
from support.memory import resident_bytes
from support.oracle import TOLERANCE, random_layer, same_bits
from support.selection.marks import exhaustive_except

KINDS = ["bf16", "fp8", "int4", "int8", "q4_k"]


@pytest.mark.parametrize("case", KINDS)
@pytest.mark.parametrize("tokens", [6, 16, 70])
def test_inactive_routes_add_exactly_zero(case, tokens, backend, precision):
    layer = random_layer(case, bias=True)
    experts = layer.experts(precision=precision, **backend)
    x, ids, weights = layer.batch(tokens)
    unpadded = experts(x, ids, weights)

    junk = torch.tensor([-1, 4, 2**32, -(2**63), 2**32 + 1, 2**31]).repeat(tokens)[:tokens, None]
    ids, weights = (
        torch.cat([ids[:, :1], junk, ids[:, 1:]], 1),
        torch.cat([weights[:, :1], junk * math.nan, weights[:, 1:]], 1),
    )
    padding = torch.arange(tokens) % 3 == 1
    ids[padding], weights[padding], x[padding] = -1, math.nan, math.nan
    before = [tensor.clone() for tensor in (x, ids, weights)]
    padded = experts(x, ids, weights)

    assert same_bits(padded[padding], torch.zeros_like(padded[padding]))
    assert same_bits(padded[~padding], unpadded[~padding])
    assert all(map(same_bits, (x, ids, weights), before))


@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (3, 0), (3, 2)])
def test_nothing_to_do(tokens, top_k, backend):
    x, weights = torch.full((tokens, 256), math.nan), torch.full((tokens, top_k), math.nan)
    out = random_layer("int4").experts(**backend)(x, torch.full((tokens, top_k), -1), weights)
    assert same_bits(out, torch.zeros(tokens, 256))


def test_padding_reads_neither_expert_zero_nor_its_row_of_x():
    layer = random_layer("bf16", 2, mmap.PAGESIZE // 4, 32)
    layer.samples["down"].arguments["data"][0] = math.nan
    pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    x = torch.frombuffer(pages, dtype=torch.float32).view(2, -1).normal_()
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(x[1].data_ptr()), mmap.PAGESIZE, 0) == 0
    assert layer.experts()(x, torch.tensor([[1, -1], [-1, -1]]), torch.ones(2, 2)).isfinite().all()


@pytest.mark.parametrize("case", KINDS)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_input_spoils_its_own_token_and_no_other(case, value, backend, precision):
    layer = random_layer(case)
    experts, (x, ids, weights) = layer.experts(precision=precision, **backend), layer.batch(12)
    clean = experts(x, ids, weights)
    x[0, 77] = value
    out = experts(x, ids, weights)
    assert not out[0].isfinite().any()
    assert same_bits(out[1:], clean[1:])


@pytest.mark.parametrize("size", [0.0, 1e-42, 1e-12, 1e12])
def test_inputs_of_any_size(size, backend, precision):
    layer = random_layer("int8", bias=size < 1e-20)
    x, ids, weights = layer.batch(4)
    assert layer.error(layer.experts(precision=precision, **backend), size * x, ids, weights) <= TOLERANCE[precision]


@pytest.mark.parametrize("case", formats.TABLE)
def test_packed_stays_packed_at_real_shapes(case, exhaustive):
    shapes = [(1024, 512)]
    if exhaustive:
        shapes += [(2048, 768), (2688, 1856), (7168, 2048), (2880, 2880)]
    for width, intermediate in (shape for shape in shapes if not any(size % formats.unit(case) for size in shape)):
        # Sixteen rows are made and then repeated, since only their size matters.
        weights, stored = {}, 0
        for name, (rows, columns) in {"up": (intermediate, width), "down": (width, intermediate)}.items():
            sample = formats.sample(case, (1, 16, columns))
            height = {"fp8": 128, "fp8-32x32": 32, "fp8-tensor": rows}.get(case, 1)
            for key, value in sample.arguments.items():
                repeats = rows if key == "data" else -(-rows // height)
                sample.arguments[key] = (height, value[1]) if key == "block" else value[:, :1].expand(-1, repeats, -1)
            weights[name], stored = sample.weight(), stored + sample.source_bytes
        assert 0.99 * stored <= Experts(**weights, activation="relu2").nbytes <= 1.05 * stored


def test_nbytes_is_what_the_process_really_holds_until_the_layer_is_dropped():
    gate, down = formats.sample("q4_k", (1, 1408, 2048)), formats.sample("q5_0", (1, 2048, 1408))
    gate, down = (sample.weight(data=[sample.arguments["data"][0]] * 32) for sample in (gate, down))
    Experts(gate=gate, up=gate, down=down)
    gc.collect()
    before = resident_bytes()
    experts = Experts(gate=gate, up=gate, down=down)
    nbytes = experts.nbytes
    assert resident_bytes() - before == pytest.approx(nbytes, rel=0.04)
    assert nbytes <= 1.05 * 32 * 1408 * 2048 * (2 * 144 / 256 + 22 / 32)
    del experts
    assert resident_bytes() - before < 0.04 * nbytes


@pytest.mark.parametrize("case", KINDS)
def test_any_number_of_threads_gives_the_same_bits(case, isa, precision):
    layer = random_layer(case, 4, 512, 256)
    all_experts = [layer.experts(isa=isa, precision=precision, threads=threads) for threads in (1, 2, 3, 19)]
    for batch in (layer.batch(1), layer.batch(33)):
        first, *others = (experts(*batch) for experts in all_experts)
        assert all(same_bits(first, other) for other in others)


def assert_that_every_way_of_prefetching_gives_the_same_bits(layer, **options):
    """The four take turns in a layer's first calls. One thread has the longest strips."""
    experts, batch = layer.experts(threads=1, **options), layer.batch(1)
    first, *others = (experts(*batch) for _ in range(4))
    assert all(same_bits(first, other) for other in others)


@pytest.mark.parametrize("case", formats.TABLE)
def test_every_way_of_prefetching_gives_the_same_bits(case):
    layer = random_layer(case, 2, 768, 256)
    for precision in ("fast", "precise"):
        assert_that_every_way_of_prefetching_gives_the_same_bits(layer, precision=precision)


@pytest.mark.parametrize("case", exhaustive_except(formats.TABLE, "bf16", "fp8", "int4", "mxfp4"))
def test_every_way_of_prefetching_gives_the_same_bits_on_every_tier(case, isa):
    layer = random_layer(case, 2, 768, 256)
    for precision in ("fast", "precise"):
        assert_that_every_way_of_prefetching_gives_the_same_bits(layer, isa=isa, precision=precision)


@pytest.mark.parametrize("last_rows", [8, 24, 40])
def test_every_way_of_prefetching_takes_a_short_last_strip(last_rows, isa):
    assert_that_every_way_of_prefetching_gives_the_same_bits(random_layer("bf16", 2, 768 + last_rows, 40), isa=isa)


def test_the_callers_float_mode_neither_matters_nor_changes():
    layer = random_layer("fp8")  # whose subnormal codes would be flushed
    experts, batch = layer.experts(), layer.batch(3)
    usual = experts(*batch)
    torch.set_flush_denormal(True)
    try:
        flushed = experts(*batch)
        assert torch.tensor(1e-30) * 1e-10 == 0
    finally:
        torch.set_flush_denormal(False)
    assert same_bits(usual, flushed)


@given(rows=st.integers(1, 16), seed=st.integers(0, 1000), case=st.sampled_from(KINDS))
def test_a_token_does_not_depend_on_the_other_rows(rows, seed, case):
    layer = random_layer(case)
    experts, alone, crowd = layer.experts(), layer.batch(1, 3), layer.batch(rows, 3, seed=seed + 1)
    crowd[1][::3] = -1
    for tensor, own in zip(crowd, alone, strict=True):
        tensor[seed % rows] = own[0]
    assert same_bits(experts(*crowd)[seed % rows], experts(*alone)[0])


def misaligned(tensor, offset):
    buffer = bytearray(offset) + tensor.contiguous().view(torch.uint8).numpy().tobytes()
    return torch.frombuffer(buffer, dtype=tensor.dtype, offset=offset).view(tensor.shape)


LOAD_PATHS = {
    "per expert": lambda name, tensor: [expert.clone() for expert in tensor],
    "int32": lambda name, tensor: tensor.view(torch.int32) if name == "data" else tensor,
    "per expert int32": lambda name, tensor: list(tensor.view(torch.int32) if name == "data" else tensor),
    "columns first": lambda name, tensor: tensor.mT.contiguous().mT,
    "experts last": lambda name, tensor: tensor.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "padded rows": lambda name, tensor: torch.cat([tensor, tensor], dim=2)[:, :, : tensor.shape[2]],
    "parameters": lambda name, tensor: torch.nn.Parameter(tensor, requires_grad=tensor.is_floating_point()),
    **{f"offset {n}": lambda name, tensor, n=n: misaligned(tensor, n) for n in (1, 2, 4, 6)},
    "int32 at offset 2": lambda name, tensor: misaligned(tensor.view(torch.int32) if name == "data" else tensor, 2),
}


def reloaded(layer, change, **options):
    weights = {}
    for projection, sample in layer.samples.items():
        tensors = {name: value for name, value in sample.arguments.items() if name != "block"}
        weights[projection] = sample.weight(**{name: change(name, value) for name, value in tensors.items()})
    return layer.experts(**weights, **options)


@pytest.mark.parametrize("path", LOAD_PATHS)
@pytest.mark.parametrize("case", ["int4", "int4-zero", "bf16", "fp8", "q5_0"])
def test_the_same_bytes_give_the_same_bits_however_they_are_loaded(path, case, isa):
    if "int32" in path and "int4" not in case:
        path = "per expert"
    layer = random_layer(case)
    batch = layer.batch(9)
    assert same_bits(reloaded(layer, LOAD_PATHS[path], isa=isa)(*batch), layer.experts(isa=isa)(*batch))


def test_a_permuted_expert_map_gives_the_same_bits(backend, precision):
    layer = random_layer("int4", 8)
    x, ids, weights = layer.batch(9, top_k=5)
    expected = layer.experts(precision=precision, **backend)(x, ids, weights)
    order = torch.tensor([5, 2, 7, 0, 3, 6, 1, 4])
    for sample in layer.samples.values():
        sample.extras["global_scale"] = sample.extras["global_scale"][order]
    permuted = reloaded(layer, lambda _, tensor: tensor[order], precision=precision, **backend)
    assert same_bits(permuted(x, localize(ids, order.argsort()), weights), expected)


def test_an_expert_map_keeps_inactive_routes_inactive():
    assert localize(torch.tensor([[-1, 0, 1, 2, 3, -7]]), torch.tensor([1, -1, 0])).tolist() == [[-1, 1, -1, 0, -1, -1]]


@pytest.mark.parametrize("path", ["columns first", "padded rows", "offset 1", "offset 2", "offset 6"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_inputs_may_have_any_strides_and_alignment(path, dtype, backend):
    layer = random_layer("int4")
    experts, batch = layer.experts(**backend), layer.batch(9, dtype=dtype)
    assert same_bits(experts(*(LOAD_PATHS[path]("x", tensor[None])[0] for tensor in batch)), experts(*batch))


def test_padding_in_fp8_scales_is_never_read(backend):
    layer = random_layer("fp8", 2, 2560, 640)
    scale = layer.samples["down"].arguments["scale"]
    padded = torch.cat([scale, torch.full((2, 20, 1), math.nan)], dim=2)
    assert padded.shape == (2, 20, 6)
    batch = layer.batch(3)
    assert same_bits(
        layer.experts(down=layer.samples["down"].weight(scale=padded), **backend)(*batch),
        layer.experts(**backend)(*batch),
    )


def test_the_caller_may_overwrite_its_tensors_once_experts_are_built():
    layer = random_layer("int4", bias=True)
    experts, batch = layer.experts(), layer.batch(3)
    before = experts(*batch)
    for sample in layer.samples.values():
        for tensor in (sample.arguments["data"], sample.arguments["scale"], *sample.extras.values()):
            tensor.zero_()
    assert same_bits(experts(*batch), before)


def test_unpack_routes_gives_views():
    layer = random_layer("int4")
    x, ids, weights = layer.batch(5)
    ids[3] = -1  # a NaN when read as a float
    payload = torch.cat([weights.view(torch.int32), ids.int()]).view(torch.float32)
    unpacked_ids, unpacked_weights = unpack_routes(payload)
    assert unpacked_ids.dtype == torch.int32 and torch.equal(unpacked_ids, ids)
    assert (unpacked_weights.data_ptr(), unpacked_ids.data_ptr()) == (payload.data_ptr(), payload[5].data_ptr())
    assert same_bits(layer.experts()(x, *unpack_routes(payload)), layer.experts()(x, ids, weights))
