"""Random valid weights in every format, with their values. Nothing here uses the plugin's own decoders."""

import functools
from dataclasses import dataclass, field

import gguf
import numpy as np
import torch

from moe_plugin import Weight
from support import ik_types

FINITE_E4M3 = [code for code in range(256) if code & 0x7F != 0x7F]


@dataclass
class Sample:
    format: str
    arguments: dict  # of Weight
    values: np.ndarray  # float64 [E, N, K], before global_scale
    extras: dict = field(default_factory=dict)

    def weight(self, **changes):
        return Weight(self.format, **{**self.arguments, **self.extras, **changes})

    def matrix(self, expert):
        return self.values[expert] * (
            float(self.extras["global_scale"][expert]) if "global_scale" in self.extras else 1
        )

    @property
    def source_bytes(self):
        return sum(value.nbytes for value in self.arguments.values() if isinstance(value, torch.Tensor))


def minifloat(codes, exponent_bits, mantissa_bits):
    """From the definition: sign, biased exponent, mantissa."""
    codes = codes.astype(np.int64)
    sign = 1 - 2 * (codes >> exponent_bits + mantissa_bits)
    exponent, mantissa = codes >> mantissa_bits & 2**exponent_bits - 1, codes & 2**mantissa_bits - 1
    power = np.maximum(exponent, 1) - (2 ** (exponent_bits - 1) - 1)
    return sign * ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0**power


def e4m3(codes):
    return np.where(np.arange(256) & 0x7F == 0x7F, np.nan, minifloat(np.arange(256), 4, 3))[codes]


def e2m1(codes):
    return minifloat(np.arange(16), 2, 1)[codes]


def nibble_bytes(codes):
    return torch.from_numpy((codes[..., 0::2] + 16 * codes[..., 1::2]).astype(np.uint8))


def spread(per_block, block, shape):
    return per_block.repeat(block[0], axis=1).repeat(block[1], axis=2)[:, : shape[1], : shape[2]]


def _scales(rng, shape, block, dtype, signed=True):
    size = (shape[0], -(-shape[1] // block[0]), -(-shape[2] // block[1]))
    scale = torch.from_numpy(rng.uniform(0.25, 1, size) * rng.choice([-1, 1] if signed else [1], size)).to(dtype)
    return scale, spread(scale.double().numpy(), block, shape)


def float16(rng, shape, *, format, dtype):
    data = torch.from_numpy(rng.standard_normal(shape)).to(dtype)
    return Sample(format, {"data": data}, data.double().numpy())


def integers(rng, shape, *, bits, group=32, dtype=torch.bfloat16, zero_points=False):
    block = (1, group or shape[2])
    codes, zeros = rng.integers(0, 2**bits, shape), 2 ** (bits - 1)
    scale, scales = _scales(rng, shape, block, dtype)
    data = nibble_bytes(codes) if bits == 4 else torch.from_numpy((codes - zeros).astype(np.int8))
    arguments = {"data": data, "scale": scale, "block": block}
    if zero_points:
        points = rng.integers(0, 17 if bits == 4 else 256, scale.shape, dtype=np.uint8)
        arguments["zero_point"], zeros = torch.from_numpy(points), spread(points, block, shape)
    return Sample(f"int{bits}", arguments, (codes - zeros) * scales)


def fp8(rng, shape, *, block=(128, 128), dtype=torch.float32):
    block = (block[0] or shape[1], block[1] or shape[2])
    codes = rng.choice(FINITE_E4M3, shape).astype(np.uint8)
    scale, scales = _scales(rng, shape, block, dtype, signed=False)
    data = torch.from_numpy(codes).view(torch.float8_e4m3fn)
    return Sample("fp8", {"data": data, "scale": scale, "block": block}, e4m3(codes) * scales)


def _e8m0_scales(rng, shape, scale_bytes):
    scale = rng.choice(scale_bytes, (*shape[:2], shape[2] // 32)).astype(np.uint8)
    values = np.where(scale == 255, np.nan, 2.0 ** (scale.astype(int) - 127))
    return torch.from_numpy(scale), spread(values, (1, 32), shape)


def mxfp8(rng, shape, *, scale_bytes=range(116, 120)):
    codes = rng.choice(FINITE_E4M3, shape).astype(np.uint8)
    scale, scales = _e8m0_scales(rng, shape, scale_bytes)
    data = torch.from_numpy(codes).view(torch.float8_e4m3fn)
    return Sample("mxfp8", {"data": data, "scale": scale}, e4m3(codes) * scales)


def mxfp4(rng, shape, *, scale_bytes=range(122, 126)):
    codes = rng.integers(0, 16, shape)
    scale, scales = _e8m0_scales(rng, shape, scale_bytes)
    return Sample("mxfp4", {"data": nibble_bytes(codes), "scale": scale}, e2m1(codes) * scales)


def nvfp4(rng, shape, *, scale_bytes=range(0x28, 0x40)):
    codes, scale = rng.integers(0, 16, shape), rng.choice(scale_bytes, (*shape[:2], shape[2] // 16)).astype(np.uint8)
    arguments = {"data": nibble_bytes(codes), "scale": torch.from_numpy(scale).view(torch.float8_e4m3fn)}
    return Sample("nvfp4", arguments, e2m1(codes) * spread(e4m3(scale), (1, 16), shape))


def gguf_blocks(rng, shape, *, kind, halves=(), scale_bytes=None):
    """Random bytes, except in the fp16 fields at the offsets `halves` and in the scales that are not plain fp16."""
    quantization = gguf.GGMLQuantizationType[kind]
    columns, size = gguf.GGML_QUANT_SIZES[quantization]
    blocks = rng.integers(0, 256, (*shape[:2], shape[2] // columns, size), dtype=np.uint8)

    def random_halves():
        return (rng.uniform(0.25, 1, blocks.shape[:3]) * rng.choice([-1, 1], blocks.shape[:3]) / 64).astype(np.float16)

    for offset in halves:
        blocks[..., offset : offset + 2] = random_halves()[..., None].view(np.uint8)
    if kind == "IQ1_M":  # one nibble of the fp16 scale is at the top of each of the last four fields
        nibbles = random_halves().view(np.uint16)[..., None] >> np.arange(0, 16, 4) & 15
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles << 4
    if scale_bytes is not None:
        count = size - columns // 2
        blocks[..., :count] = rng.choice(scale_bytes, (*blocks.shape[:3], count))
    data = blocks.reshape(*shape[:2], -1)
    with np.errstate(over="ignore"):
        values = gguf.quants.dequantize(data, quantization).astype(np.float64)
    return Sample(f"gguf_{kind.lower()}" if "FP4" in kind else kind.lower(), {"data": torch.from_numpy(data)}, values)


def ik_blocks(rng, shape, *, format):
    """Random bytes, except in the float scale that starts each block or each row."""
    columns, size, row_scale, _ = ik_types.TYPES[format]
    blocks = rng.integers(0, 256, (*shape[:2], shape[2] // columns, size), dtype=np.uint8)
    count = (*shape[:2], 1) if row_scale else (*blocks.shape[:3], 1)
    scales = (rng.uniform(0.25, 1, count) * rng.choice([-1, 1], count) / 64).astype(row_scale or np.float16)
    data = blocks.reshape(*shape[:2], -1)
    if row_scale:
        data = np.concatenate([scales.view(np.uint8), data], axis=2)
    else:
        blocks[..., :2] = scales.view(np.uint8)
    return Sample(format, {"data": torch.from_numpy(data)}, ik_types.dequantize(data, format))


def _row(unit, make, **options):
    return unit, functools.partial(make, **options)


def _gguf_row(kind, *halves, **options):
    return _row(
        gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0], gguf_blocks, kind=kind, halves=halves, **options
    )


# A row for each format and each way of scaling it: what K must be a multiple of, and how to make a sample.
TABLE = {
    "bf16": _row(1, float16, format="bf16", dtype=torch.bfloat16),
    "fp16": _row(1, float16, format="fp16", dtype=torch.float16),
    "fp8": _row(1, fp8),
    "fp8-32x32": _row(1, fp8, block=(32, 32), dtype=torch.float16),
    "fp8-1x32": _row(1, fp8, block=(1, 32), dtype=torch.bfloat16),
    "fp8-channel": _row(1, fp8, block=(1, None)),
    "fp8-tensor": _row(1, fp8, block=(None, None), dtype=torch.bfloat16),
    "mxfp8": _row(32, mxfp8),
    "mxfp4": _row(32, mxfp4),
    "nvfp4": _row(16, nvfp4),
    "int4": _row(32, integers, bits=4),
    "int4-g64": _row(64, integers, bits=4, group=64, dtype=torch.float32),
    "int4-g256": _row(256, integers, bits=4, group=256, dtype=torch.float16),
    "int4-channel": _row(32, integers, bits=4, group=None),
    "int4-zero": _row(32, integers, bits=4, zero_points=True),
    "int4-g128-zero": _row(128, integers, bits=4, group=128, dtype=torch.float16, zero_points=True),
    "int4-channel-zero": _row(32, integers, bits=4, group=None, dtype=torch.float32, zero_points=True),
    "int4-g16": _row(16, integers, bits=4, group=16),
    "int4-g16-zero": _row(16, integers, bits=4, group=16, dtype=torch.float32, zero_points=True),
    "int8": _row(32, integers, bits=8),
    "int8-g128": _row(128, integers, bits=8, group=128, dtype=torch.float16),
    "int8-channel": _row(32, integers, bits=8, group=None, dtype=torch.float32),
    "int8-g128-zero": _row(128, integers, bits=8, group=128, dtype=torch.float16, zero_points=True),
    "int8-g16": _row(16, integers, bits=8, group=16, dtype=torch.float32),
    "int8-g16-zero": _row(16, integers, bits=8, group=16, dtype=torch.float16, zero_points=True),
    "q4_0": _gguf_row("Q4_0", 0),
    "q4_1": _gguf_row("Q4_1", 0, 2),
    "q5_0": _gguf_row("Q5_0", 0),
    "q5_1": _gguf_row("Q5_1", 0, 2),
    "q8_0": _gguf_row("Q8_0", 0),
    "q2_k": _gguf_row("Q2_K", 80, 82),
    "q3_k": _gguf_row("Q3_K", 108),
    "q4_k": _gguf_row("Q4_K", 0, 2),
    "q5_k": _gguf_row("Q5_K", 0, 2),
    "q6_k": _gguf_row("Q6_K", 208),
    "iq4_nl": _gguf_row("IQ4_NL", 0),
    "iq4_xs": _gguf_row("IQ4_XS", 0),
    "iq3_xxs": _gguf_row("IQ3_XXS", 0),
    "iq3_s": _gguf_row("IQ3_S", 0),
    "iq2_xxs": _gguf_row("IQ2_XXS", 0),
    "iq2_xs": _gguf_row("IQ2_XS", 0),
    "iq2_s": _gguf_row("IQ2_S", 0),
    "iq1_s": _gguf_row("IQ1_S", 0),
    "iq1_m": _gguf_row("IQ1_M"),
    "gguf_mxfp4": _gguf_row("MXFP4", scale_bytes=range(122, 126)),
    "gguf_nvfp4": _gguf_row("NVFP4", scale_bytes=range(0x28, 0x40)),
    **{name: _row(columns, ik_blocks, format=name) for name, (columns, *_) in ik_types.TYPES.items()},
}


def unit(case):
    return TABLE[case][0]


def sample(case, shape, seed=0, **options):
    return TABLE[case][1](np.random.default_rng(seed), shape, **options)
