"""Floating-point weights."""

import torch

from moe_plugin.formats.description import Codec, Format


def _float16(name: str, dtype: torch.dtype, struct: str) -> Format:
    def sample(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
        values = torch.randn(*shape[:-1], shape[-1] // 2, generator=generator, dtype=torch.float32, device="cpu")
        return values.to(dtype).view(torch.uint8)

    return Format(
        name,
        Codec("float16.h", struct),
        dtypes=(dtype,),
        unit_columns=1,
        unit_bytes=2,
        decode=lambda data: data.view(dtype).double(),
        sample=sample,
        multiplies_floats=True,
    )


BF16 = _float16("bf16", torch.bfloat16, "Bf16")
FP16 = _float16("fp16", torch.float16, "Fp16")
