"""GGUF's block types. Sizes, codebooks and reference decoders come from the gguf package, which lacks only Q2_0."""

import dataclasses
from collections.abc import Callable

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from moe_plugin.core.formats import codebooks
from moe_plugin.core.formats.blocks import FIRST_HALF, block_format, fields, halves_at, leading_scale
from moe_plugin.core.formats.description import Codec, Format

# `Format.exponents` of the types that have anything other than one fp16 scale at a block's start.
# IQ1_M spreads its scale over four words, and NVFP4's scales are always finite.
_EXPONENTS = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), halves_at(0, 2)),
    "Q2_K": halves_at(80, 82),
    "Q3_K": halves_at(108),
    "Q6_K": halves_at(208),
    "IQ1_M": ((52, 4, 0x7000C000),),
    "MXFP4": ((0, 1, 0xFF),),
    "NVFP4": (),
}


def _format(type_name: str, header: str, struct: str, codebook: Callable[[], bytes] | None = None) -> Format:
    """Return the format of a type that the gguf package can decode."""
    kind = GGMLQuantizationType[type_name]
    name = f"gguf_{type_name.lower()}" if "FP4" in type_name else type_name.lower()
    codec = Codec(header, struct, codebook)
    columns, size = GGML_QUANT_SIZES[kind]
    exponents = _EXPONENTS.get(type_name, FIRST_HALF)
    return block_format(name, codec, columns, size, lambda blocks: quants.dequantize(blocks, kind), None, exponents)


def _decode_q2_0(blocks: np.ndarray) -> np.ndarray:
    return leading_scale(blocks) * (fields(blocks[:, 2:], 2) - 1)


def _grid(type_name: str, struct: str, recoded_bytes: int) -> Format:
    """Return the format of a type whose codes index a grid of points, with its recoded codec."""
    kind = getattr(quants, type_name)
    code_bits = 3 if type_name.startswith("IQ2") else 4
    recoded = Codec("gguf/recoded_grids.h", f"Recoded{struct}", lambda: codebooks.of_grid(kind, code_bits))
    format = _format(type_name, "gguf/gguf_grids.h", struct, lambda: codebooks.of_grid(kind))
    return dataclasses.replace(format, recoded_codec=recoded, recoded_unit_bytes=recoded_bytes)


GGUF_FORMATS = (
    *(_format(name, "gguf/gguf_legacy.h", name) for name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")),
    block_format("q2_0", Codec("gguf/gguf_legacy.h", "Q2_0"), 64, 18, _decode_q2_0),
    *(_format(name, "gguf/gguf_k.h", name) for name in ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")),
    _format("IQ4_NL", "gguf/gguf_iq4.h", "Iq4Nl", codebooks.iq4),
    _format("IQ4_XS", "gguf/gguf_iq4.h", "Iq4Xs", codebooks.iq4),
    _grid("IQ3_XXS", "Iq3Xxs", 134),
    _grid("IQ3_S", "Iq3S", 134),
    _grid("IQ2_XXS", "Iq2Xxs", 102),
    _grid("IQ2_XS", "Iq2Xs", 106),
    _grid("IQ2_S", "Iq2S", 106),
    _grid("IQ1_S", "Iq1S", 71),
    _grid("IQ1_M", "Iq1M", 78),
    _format("MXFP4", "fp4.h", "GgufMxfp4", codebooks.e2m1),
    _format("NVFP4", "fp4.h", "GgufNvfp4", codebooks.e2m1),
)
