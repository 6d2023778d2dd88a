"""ik_llama.cpp's `_KT` types, in which an index seeds a generator that gives the values of 4 or 8 columns.

The factors of IQ2_KT and IQ3_KT are those of its kernels for x86, at 8337e4cd3. For IQ3_KT, some of its other kernels
have 1.015 or 1.05.
"""

from collections.abc import Callable

import numpy as np
import torch
from gguf import quants

from moe_plugin.core.formats import codebooks
from moe_plugin.core.formats.blocks import block_format, fields
from moe_plugin.core.formats.description import Codec, Format

_MULTIPLIER = np.uint32(0xCBAC1FED)
_FIRST_SEED = 4096
_SCALES = np.array(quants.IQ4_NL.kvalues)


def _values(indices: np.ndarray) -> np.ndarray:
    """Return the values that a block's indices stand for, as `[blocks, 8, 32]`."""
    powers = np.cumprod(np.full(256 // indices.shape[1], _MULTIPLIER), dtype=np.uint32)
    states = (indices.astype(np.uint32, order="C") + _FIRST_SEED)[..., None] * powers
    return (states.view(np.uint8) & 63).reshape(len(indices), 8, 32, 4).sum(axis=3, dtype=np.int16) - 126


def _decode_iq1_kt(blocks: np.ndarray) -> np.ndarray:
    scales, top_bits = np.split(fields(blocks[:, :8], 4, run=8), 2, axis=1)
    top_bit = (top_bits[..., None] >> np.arange(4) & 1).reshape(-1, 32)
    indices = blocks[:, 8:40] | fields(blocks[:, 40:], 4, run=16) << 8 | top_bit << 12
    return _SCALES[scales][..., None] * _values(indices)


# ik_llama.cpp's kernels apply the factors in these two, though its own decoders of a row do not.
def _decode_iq2_kt(blocks: np.ndarray) -> np.ndarray:
    scales = 1.05 * _SCALES[fields(blocks[:, :4], 4, run=4)]
    return scales[..., None] * _values(blocks[:, 4:].copy().view(np.uint16))


def _decode_iq3_kt(blocks: np.ndarray) -> np.ndarray:
    scales = 1.01 * fields(blocks[:, :4], 4, run=4)
    signs = 1 - 2 * fields(blocks[:, 68:], 1, run=32).reshape(-1, 8, 32)
    return scales[..., None] * signs * abs(_values(blocks[:, 4:68].copy().view(np.uint16)))


def _decode_iq4_kt(blocks: np.ndarray) -> np.ndarray:
    words = blocks[:, :32].copy().view(np.uint32).astype(np.int64)[..., None]
    top_bits = (words >> np.arange(8, 32, 3) & 7 | (words & 1) << 3).reshape(-1, 64)
    indices = blocks[:, 32:96] | fields(blocks[:, 96:], 4, run=32) << 8 | top_bits << 12
    return ((words >> 1 & 127) - 64) * _values(indices)


def _format(bits: int, size: int, decode: Callable[[np.ndarray], np.ndarray]) -> Format:
    codec = Codec("gguf/ik_trellis.h", f"Iq{bits}Kt", codebooks.iq4 if bits <= 2 else None)
    return block_format(f"iq{bits}_kt", codec, 256, size, decode, torch.float32)


TRELLIS_FORMATS = (
    _format(1, 56, _decode_iq1_kt),
    _format(2, 68, _decode_iq2_kt),
    _format(3, 100, _decode_iq3_kt),
    _format(4, 128, _decode_iq4_kt),
)
