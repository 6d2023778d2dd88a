"""Reads single weights back out of the kernels, so that no sum can hide a wrong one."""

import numpy as np
import pytest
import torch

from moe_plugin import Experts, Weight
from support import formats

SIZE = 512


def read_back_both_ways(down, backend, probe=1.0):
    """With up as the identity, token k makes hidden value k alone non-zero, and so yields column k of down."""
    _, rows, columns = down._shape
    up = Weight("bf16", torch.eye(columns, rows, dtype=torch.bfloat16)[None])
    experts = Experts(up=up, down=down, activation="relu2", **backend)
    x, ids, weights = (
        probe * torch.eye(columns, rows),
        torch.zeros(columns, 1, dtype=torch.int32),
        torch.ones(columns, 1),
    )
    prefill = experts(x, ids, weights)
    few = 16 if backend.is_gpu else 1
    decode = torch.cat([experts(rows, ids[: len(rows)], weights[: len(rows)]) for rows in x.split(few)])
    return (out.double().numpy().T / probe**2 for out in (prefill, decode))


def read_back(down, backend, probe=1.0):
    prefill, decode = read_back_both_ways(down, backend, probe)
    np.testing.assert_array_equal(prefill, decode)
    return prefill


def assert_decodes(sample, backend, probe=1.0):
    expected = sample.values[0].copy()
    expected[np.isnan(expected).any(axis=1)] = np.nan
    np.testing.assert_allclose(read_back(sample.weight(), backend, probe), expected, rtol=1e-6, atol=0)


def assert_decodes_every_position(sample, backend):
    # Formats with offsets subtract, so their rounding is relative to the largest weight.
    np.testing.assert_allclose(
        read_back(sample.weight(), backend), sample.values[0], rtol=0, atol=1e-6 * abs(sample.values).max()
    )


@pytest.mark.parametrize("case", formats.TABLE)
def test_every_position_of_every_block(case, backend):
    sample = formats.sample(case, (1, SIZE, SIZE // 2 if backend.is_emulated else SIZE))
    assert_decodes_every_position(sample, backend)


@pytest.mark.parametrize("case", ["int4-g16", "int4-g16-zero", "int8-g16", "int8-g16-zero"])
@pytest.mark.parametrize(("group", "columns"), [(16, 80), (48, 144), (48, 192), (None, 112)])
def test_groups_that_end_within_a_step(case, group, columns, backend):
    sample = formats.sample(case, (1, 200, columns), group=group)
    assert_decodes_every_position(sample, backend)


@pytest.mark.parametrize("block", [(1, 32), (16, 32)])
@pytest.mark.parametrize("scale", [2.0**-40, 1.0, 2.0**20])
def test_every_fp8_code(block, scale, backend):
    finite = np.array(formats.FINITE_E4M3, np.uint8)
    codes = finite[np.add.outer(np.arange(256), np.arange(32)) % 254][None]
    scales = torch.full((1, 256 // block[0], 1), scale)
    arguments = {"data": torch.from_numpy(codes).view(torch.float8_e4m3fn), "scale": scales, "block": block}
    assert_decodes(formats.Sample("fp8", arguments, formats.e4m3(codes) * scale), backend)


@pytest.mark.parametrize("case", ["fp8", "fp8-1x32", "fp8-channel", "mxfp8"])
@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_an_fp8_nan_is_never_a_number(case, code, backend):
    sample = formats.sample(case, (1, 64, 64))
    sample.arguments["data"].view(torch.uint8)[0, 21, 45] = code
    values = read_back(sample.weight(), backend)
    assert np.isnan(values[21]).all()
    assert np.isfinite(values[:16]).all() and np.isfinite(values[32:]).all()


@pytest.mark.parametrize(
    ("case", "scale_bytes", "probe"),
    [
        *((case, range(128), 2.0**20) for case in ("mxfp4", "gguf_mxfp4")),
        ("mxfp4", range(128, 255), 2.0**-20),
        ("mxfp8", range(128), 2.0**20),
        ("mxfp8", range(128, 247), 2.0**-20),  # beyond these, weights overflow fp32
        ("mxfp8", [*range(110, 128), 200], 1.0),  # one large scale in a tile ends the shortcut for small ones
        ("gguf_mxfp4", range(128, 253), 2.0**-20),  # beyond these, the gguf package's own fp32 overflows
        ("nvfp4", formats.FINITE_E4M3, 1.0),
        ("gguf_nvfp4", range(256), 1.0),
    ],
)
def test_every_small_float_under_every_scale(case, scale_bytes, probe, backend):
    sample = formats.sample(case, (1, 2048, 128), scale_bytes=scale_bytes)
    assert_decodes(sample, backend, probe)


@pytest.mark.parametrize("byte", [253, 254, 255])
def test_the_largest_gguf_mxfp4_scales_are_finite(byte, backend):
    sample = formats.sample("gguf_mxfp4", (1, 32, 32), scale_bytes=[127])
    sample.arguments["data"][..., 0] = byte
    sample.values *= 2.0 ** (byte - 127)
    assert_decodes(sample, backend, probe=2.0**-20)


@pytest.mark.parametrize(("case", "byte"), [("mxfp8", 0xFF), ("mxfp4", 0xFF), ("nvfp4", 0x7F), ("nvfp4", 0xFF)])
def test_nan_scales(case, byte, backend):
    assert np.isnan(read_back(formats.sample(case, (1, 32, 32), scale_bytes=[byte]).weight(), backend)).all()


@pytest.mark.parametrize("format", ["bf16", "fp16"])
def test_every_finite_16_bit_code(format, backend):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(
        torch.bfloat16 if format == "bf16" else torch.float16
    )
    data = values.nan_to_num(0, 0, 0).view(1, 256, 256)
    expected = data.double().numpy()
    if format == "fp16" or backend.name not in ("avx512_bf16", "amx"):
        assert_decodes(formats.Sample(format, {"data": data}, expected), backend)
        return
    # The bf16 instructions take subnormal numbers as zero. AMX's run only in prefill.
    flushed = np.where(abs(expected[0]) < 2.0**-126, 0, expected[0])
    prefill, decode = read_back_both_ways(Weight(format, data), backend)
    np.testing.assert_array_equal(prefill, flushed)
    np.testing.assert_array_equal(decode, expected[0] if backend.name == "amx" else flushed)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_outputs_are_rounded_as_torch_rounds(dtype, backend):
    """The bias carries chosen fp32 values to the output: ties, subnormals, overflow and NaN among them."""
    exact = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).float()
    values = torch.cat([exact, (exact[1:] + exact[:-1]) / 2, exact * 1.0003, torch.tensor([65519.0, 65520.0, 1e38])])
    up, down = torch.zeros(1, 1, len(values), dtype=dtype), torch.zeros(1, len(values), 1, dtype=dtype)
    format = "bf16" if dtype == torch.bfloat16 else "fp16"
    experts = Experts(
        up=Weight(format, up), down=Weight(format, down, bias=values[None]), activation="relu2", **backend
    )
    out = experts(up[0], torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1))
    torch.testing.assert_close(out[0], values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("case", ["iq2_ks", "iq5_ks"])
def test_row_scales_in_a_last_tile_that_is_not_full(case, backend):
    sample = formats.sample(case, (1, 275, 256))
    assert_decodes_every_position(sample, backend)
