"""Every format, precision and tier against float64."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_plugin.core.formats import FORMATS
from support import formats, ik_types
from support.oracle import TOLERANCE, random_layer, relative_error, same_bits
from support.selection.marks import exhaustive_row

cached_layer = functools.lru_cache(maxsize=1)(random_layer)


@pytest.fixture(scope="module", params=formats.TABLE)
def case(request):
    return request.param


def test_the_table_covers_every_format_and_codec():
    weights = [formats.sample(case, (1, 32, 256)).weight() for case in formats.TABLE]
    assert {weight._format.name for weight in weights} == set(FORMATS)
    assert {weight._encoding.codec for weight in weights} == {
        codec for format in FORMATS.values() for codec in format.codecs
    }


def test_decode_and_prefill_agree_with_float64(case, backend, precision):
    layer = cached_layer(case, 4, 768, 256)
    experts = layer.experts(precision=precision, **backend)
    assert experts.kernel == f"{layer.samples['up'].format}/{backend.name}/{precision}"
    x, ids, weights = layer.batch(40)
    assert layer.error(experts, x, ids, weights) <= TOLERANCE[precision]
    # One to thirteen routes to an expert cross every threshold between the CPU's paths.
    ids[:] = ids[0].clone()
    together = experts(x[:16], ids[:16], weights[:16])
    for tokens in (1, 3) if backend.is_gpu else range(1, 14):
        assert same_bits(experts(x[:tokens], ids[:tokens], weights[:tokens]), together[:tokens])
    assert layer.error(experts, x[:1], ids[:1], weights[:1]) <= TOLERANCE[precision]
    on_float_tiles = backend.name == "amx" and layer.samples["up"].format in ("bf16", "fp8", "mxfp8")
    rounds_differently = backend.get("device") == "cuda" or on_float_tiles
    assert same_bits(experts(x, ids, weights)[:16], together) != rounds_differently


@pytest.mark.parametrize("up", ["bf16", "fp8", "int4-zero", "q6_k"])
def test_groups_around_every_threshold_of_prefill(up, backend, precision):
    """Rows are long enough for several panels."""
    counts = torch.tensor([4, 5, 6, 7, 8, 9, 11, 12, 13, 15, 16, 17, 21, 33])
    layer = cached_layer(("bf16", up, "bf16"), len(counts), 1280, 48)
    x, _, weights = layer.batch(int(counts.sum()), top_k=1)
    ids = torch.arange(len(counts)).repeat_interleave(counts)[:, None]
    out, expected = layer.experts(precision=precision, **backend)(x, ids, weights), layer.expected(x, ids, weights)
    for expert in range(len(counts)):
        own = ids[:, 0] == expert
        assert relative_error(out[own], expected[own]) <= TOLERANCE[precision]


def test_outlier_channels(case, backend):
    layer = cached_layer(case, 4, 768, 256)
    x, ids, weights = layer.batch(32)
    x[:, 5::97] *= 20
    assert layer.error(layer.experts(**backend), x / 2, ids, weights) <= 2.5e-2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64])
def test_input_types(dtype, id_dtype, backend, precision):
    layer = cached_layer("int4")
    x, ids, weights = layer.batch(9, dtype=dtype)
    experts, batch = layer.experts(precision=precision, **backend), (x, ids.to(id_dtype), weights.to(dtype))
    assert layer.error(experts, *batch) <= TOLERANCE[precision]
    assert same_bits(experts(*batch), experts(x.float(), ids, weights.to(dtype).double()).to(dtype))


@pytest.mark.parametrize(
    ("cases", "width", "intermediate"),
    [
        ("mxfp4", 2880, 352),
        ("nvfp4", 336, 1856),
        ("int4", 352, 1856),
        exhaustive_row("fp8", 2880, 352),
        ("fp8", 203, 77),
        ("bf16", 203, 77),
        (("q4_k", "q4_k", "q5_0"), 512, 1408),
        (("q6_k", "iq2_xxs", "iq4_nl"), 256, 96),
        (("iq5_ks", "iq5_ks", "q2_0"), 512, 192),
        (("mxfp8", "q2_0", "iq5_ks"), 192, 256),
        (("bf16", "int8", "fp8"), 96, 41),
        (("int4", "fp16", "q3_k"), 160, 256),
    ],
)
def test_ragged_sizes_and_mixed_formats(cases, width, intermediate, backend, precision):
    layer = cached_layer(cases, 2, width, intermediate, bias=True)
    experts = layer.experts(precision=precision, **backend)
    for tokens in (1, 11, 19):
        assert layer.error(experts, *layer.batch(tokens)) <= TOLERANCE[precision]


@given(case=st.sampled_from(sorted(formats.TABLE)), data=st.data())
def test_any_whole_number_of_blocks(case, data):
    unit = formats.unit(case)
    sizes = st.integers(-(-8 // unit), max(3, 150 // unit)).map(lambda blocks: blocks * unit)
    layer = random_layer(case, 3, data.draw(sizes), data.draw(sizes), bias=data.draw(st.booleans()))
    experts = layer.experts(precision="precise", threads=data.draw(st.integers(1, 5)))
    assert layer.error(experts, *layer.batch(data.draw(st.integers(1, 20)))) <= TOLERANCE["precise"]


@pytest.mark.parametrize(("tokens", "top_k"), [(3, 32), (95, 1), (96, 40), (97, 40), (409, 40), (410, 40), (900, 40)])
def test_large_groups_and_batches_of_several_passes(tokens, top_k, backend, precision):
    layer = cached_layer("int4", 40, 64, 32)
    assert (
        layer.error(layer.experts(precision=precision, **backend), *layer.batch(tokens, top_k)) <= TOLERANCE[precision]
    )


def test_a_token_may_use_one_expert_twice(backend):
    layer = cached_layer("int4")
    x, ids, weights = layer.batch(5, top_k=3)
    ids[:, 2] = ids[:, 0]
    assert layer.error(layer.experts(**backend), x, ids, weights) <= TOLERANCE["fast"]


@pytest.mark.parametrize(
    "case", ["int8", "q2_0", "q6_0", "iq2_k", "iq2_ks", "iq5_k", "iq6_k", "q8_0", "iq4_nl", "q5_0", "q6_k", "int4"]
)
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_integer_sums_cannot_overflow(case, byte, backend, precision):
    """The largest codes against the largest inputs, all of one sign."""
    layer = random_layer(case, 1, activation="relu2")
    up = layer.samples["up"]
    data = up.arguments["data"].view(torch.uint8)
    if "scale" in up.arguments:
        data[:] = byte
        codes = torch.tensor([byte & 15, byte >> 4]) - 8 if case == "int4" else data.view(torch.int8)[0, 0, :2]
        up.values = (up.arguments["scale"].double().repeat_interleave(32, 2) * codes.repeat(128)).numpy()
    elif case in ik_types.TYPES:
        columns, size, *_ = ik_types.TYPES[case]
        index_bytes = columns * int(case.lstrip("iq")[0]) // 8
        data[..., -256 // columns * size :].unflatten(2, (-1, size))[..., -index_bytes:] = byte
        up.values = ik_types.dequantize(data.numpy(), case)
    else:
        kind = formats.gguf.GGMLQuantizationType[case.upper()]
        blocks = data.view(-1, formats.gguf.GGML_QUANT_SIZES[kind][1])
        (blocks[:, :192] if case == "q6_k" else blocks[:, 2:]).fill_(byte)
        up.values = formats.gguf.quants.dequantize(data.numpy(), kind).astype(float)
    up.extras["bias"] = torch.ones(1, 256)
    _, ids, weights = layer.batch(14, top_k=1)
    x = torch.ones(14, 256) * torch.tensor([[1], [-1]]).repeat(7, 1)
    assert layer.error(layer.experts(precision=precision, **backend), x, ids, weights) <= TOLERANCE[precision]
