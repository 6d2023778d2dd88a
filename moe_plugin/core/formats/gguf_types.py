"""GGUF's block types. Sizes, codebooks and reference decoders all come from the gguf package."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from moe_plugin.core.formats import codebooks
from moe_plugin.core.formats.description import Codec, Format, random_bytes


def _format(type_name: str, header: str, struct: str, codebook: Callable[[], bytes] | None = None) -> Format:
    kind = GGMLQuantizationType[type_name]
    columns, size = GGML_QUANT_SIZES[kind]

    def decode(data: torch.Tensor) -> torch.Tensor:
        with np.errstate(all="ignore"):
            return torch.from_numpy(quants.dequantize(data.numpy(), kind)).double()

    @functools.cache
    def typical_blocks() -> torch.Tensor:
        """Random bytes give scales of every magnitude, and NaN. Those in the middle are finite and alike."""
        blocks = random_bytes((4096, size), torch.Generator().manual_seed(0))
        return blocks[decode(blocks).std(dim=1).argsort()[1984:2112]]

    def sample(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
        picks = torch.randint(
            len(typical_blocks()), (*shape[:-1], shape[-1] // size), generator=generator, device="cpu"
        )
        return typical_blocks()[picks].flatten(-2)

    return Format(
        f"gguf_{type_name.lower()}" if "FP4" in type_name else type_name.lower(),
        Codec(header, struct, codebook),
        dtypes=(torch.uint8,),
        unit_columns=columns,
        unit_bytes=size,
        decode=decode,
        sample=sample,
        packed_columns=columns,
    )


def _grid(type_name: str, struct: str) -> Format:
    return _format(type_name, "gguf_grids.h", struct, lambda: codebooks.of_grid(getattr(quants, type_name)))


GGUF_FORMATS = (
    *(_format(name, "gguf_legacy.h", name) for name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")),
    *(_format(name, "gguf_k.h", name) for name in ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")),
    _format("IQ4_NL", "gguf_iq4.h", "Iq4Nl", codebooks.iq4),
    _format("IQ4_XS", "gguf_iq4.h", "Iq4Xs", codebooks.iq4),
    _grid("IQ3_XXS", "Iq3Xxs"),
    _grid("IQ3_S", "Iq3S"),
    _grid("IQ2_XXS", "Iq2Xxs"),
    _grid("IQ2_XS", "Iq2Xs"),
    _grid("IQ2_S", "Iq2S"),
    _grid("IQ1_S", "Iq1S"),
    _grid("IQ1_M", "Iq1M"),
    _format("MXFP4", "fp4.h", "GgufMxfp4", codebooks.e2m1),
    _format("NVFP4", "fp4.h", "GgufNvfp4", codebooks.e2m1),
)
