"""Floating-point weights, from 16 bits down to 4."""

import functools
import math
from typing import Any

import torch

from moe_plugin.core.formats import codebooks
from moe_plugin.core.formats.description import Codec, Format, Scales, random_bytes, unpack_nibbles


def _plain(name: str, dtype: torch.dtype, codec: Codec, **others: Any) -> Format:
    """Return a format that stores each weight as one number of a torch dtype."""

    def sample(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
        values = torch.randn(
            *shape[:-1], shape[-1] // dtype.itemsize, generator=generator, dtype=torch.float32, device="cpu"
        )
        return (64 * values).clamp(-448, 448).to(dtype).view(torch.uint8)

    return Format(
        name,
        codec,
        dtypes=(dtype,),
        unit_columns=1,
        unit_bytes=dtype.itemsize,
        decode=lambda data: data.view(dtype).double(),
        sample=sample,
        multiplies_floats=True,
        **others,
    )


def _decode_e8m0(scale: torch.Tensor) -> torch.Tensor:
    exponent = scale.view(torch.uint8).double()
    return (exponent - 127).exp2().masked_fill(exponent == 255, math.nan)


_MX_SCALES = Scales((torch.uint8, torch.float8_e8m0fnu), (1, 32), decode=_decode_e8m0)

_fp4 = functools.partial(
    Format,
    dtypes=(torch.uint8, torch.float4_e2m1fn_x2),
    unit_columns=2,
    unit_bytes=1,
    decode=lambda data: torch.tensor(codebooks.E2M1, dtype=torch.float64, device="cpu")[unpack_nibbles(data).long()],
    sample=random_bytes,
    packed_columns=32,
)

FLOAT_FORMATS = (
    _plain("bf16", torch.bfloat16, Codec("float16.h", "Bf16")),
    _plain("fp16", torch.float16, Codec("float16.h", "Fp16")),
    _plain(
        "fp8",
        torch.float8_e4m3fn,
        Codec("fp8.h", "Fp8"),
        scales=Scales((torch.float32, torch.bfloat16, torch.float16), (128, 128), column_multiple=32, ragged=True),
        tile_scale_codec=Codec("fp8.h", "Fp8TileScale"),
    ),
    _plain("mxfp8", torch.float8_e4m3fn, Codec("fp8.h", "Mxfp8"), scales=_MX_SCALES),
    _fp4("mxfp4", Codec("fp4.h", "Mxfp4", codebooks.e2m1), scales=_MX_SCALES),
    _fp4("nvfp4", Codec("fp4.h", "Nvfp4", codebooks.e2m1), scales=Scales((torch.float8_e4m3fn,), (1, 16))),
)
