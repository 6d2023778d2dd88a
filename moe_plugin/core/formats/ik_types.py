"""The GGUF types of Iwan Kawrakow's ik_llama.cpp, whose tables of values these are. The gguf package has none of them.

In most, a weight is its group's scale times a value from a table. One bit of the group shifts the whole table by a
constant.

IQ6_K's table is the one that ik_llama.cpp's quantizer and kernels use. Its `dequantize_row_iq6_k` alone evaluates the
cubic that the table rounds, which differs by up to 0.4% of the largest value.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from gguf import quants

from moe_plugin.core.formats import codebooks
from moe_plugin.core.formats.blocks import block_format, fields, leading_scale
from moe_plugin.core.formats.description import Codec, Format

# The tables of values, by the number of bits in an index.
# fmt: off
_VALUES = {
    2: (-31, -13, 1, 17),
    3: (-63, -40, -23, -10, 1, 13, 28, 47),
    4: quants.IQ4_NL.kvalues,
    5: (
        -126, -114, -103, -92, -83, -74, -65, -57, -50, -43, -36, -30, -24, -18, -12, -6,
        -1, 5, 11, 17, 23, 29, 36, 43, 51, 59, 68, 77, 87, 97, 109, 121,
    ),
    6: (
        -127, -121, -115, -109, -104, -98, -93, -88, -84, -79, -74, -70, -66, -62, -58, -54,
        -51, -47, -44, -40, -37, -34, -31, -28, -25, -22, -19, -16, -13, -11, -8, -5,
        -2, 0, 3, 6, 9, 12, 14, 17, 20, 23, 27, 30, 33, 36, 40, 44,
        47, 51, 55, 59, 63, 68, 72, 77, 82, 87, 92, 98, 103, 109, 115, 121,
    ),
}
# fmt: on
_SHIFTS = {2: 5, 3: 4, 4: 4, 5: 2, 6: 1}
# IQ2_KL's 32 pairs of 3-bit values: for each first one, the second ones that it goes with.
_SECONDS = (
    (2, 5),
    (0, 3, 5, 7),
    (1, 2, 4, 5, 6),
    (0, 4, 5, 7),
    (2, 3, 4, 5, 6),
    (1, 2, 3, 4, 5),
    (0, 2, 4, 6, 7),
    (2, 5),
)
_PAIRS = np.array(_VALUES[3])[[(first, second) for first, seconds in enumerate(_SECONDS) for second in seconds]]

_Groups = tuple[np.ndarray, np.ndarray]  # the scales and the shift bits of a block's groups


def _indices(data: np.ndarray, bits: int) -> np.ndarray:
    """Return each weight's index into the table of values."""
    if bits == 4:
        return fields(data, 4, run=16)
    low_bits = 2 if bits < 4 else 4
    low = data[:, : 32 * low_bits]
    high = data[:, 32 * low_bits :]
    indices = fields(low, low_bits, run=32)
    if high.size:
        indices |= fields(high, bits - low_bits, run=32) << low_bits
    return indices


def _weights(groups: _Groups, data: np.ndarray, bits: int) -> np.ndarray:
    """Return the blocks' weights, by block, group and column."""
    scales, shifts = groups
    values = np.array(_VALUES[bits])[_indices(data, bits)].reshape(*scales.shape, -1)
    return scales[..., None] * (values + _SHIFTS[bits] * shifts[..., None])


def _in_block(group_scales: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], _Groups]:
    """Return a reader for headers that hold an fp16 scale, 16 shift bits, and what `group_scales` reads."""
    return lambda header: (leading_scale(header) * group_scales(header[:, 4:]), fields(header[:, 2:4], 1))


def _signed_odd(scales: np.ndarray) -> np.ndarray:
    """Return group scales that are stored as 16 signs, and then nibbles that count the odd numbers."""
    return (1 - 2 * fields(scales[:, :2], 1)) * (2 * fields(scales[:, 2:], 4) + 1)


def _six_bits(scales: np.ndarray) -> np.ndarray:
    """Return group scales that are stored as their top two bits, and then their low nibbles."""
    return 16 * fields(scales[:, :4], 2) + fields(scales[:, 4:], 4) - 32


def _iq2_ks(header: np.ndarray) -> _Groups:
    return 16 * fields(header[:, 1:2], 1) + fields(header[:, 2:], 4) - 16, fields(header[:, :1], 1)


def _iq3_ks(header: np.ndarray) -> _Groups:
    return 16 * fields(header[:, :1], 1) + fields(header[:, 2:], 4, run=4) - 16, fields(header[:, 1:2], 1)


def _seven_bits(header: np.ndarray) -> _Groups:
    """Return groups that are stored as a byte each: the shift in the lowest bit, and the scale in the others."""
    return (header & 254) - 127.0, header & 1


def _decode_iq4_kss(blocks: np.ndarray) -> np.ndarray:
    header = np.packbits(blocks[:, ::2] & 1, axis=1, bitorder="little")
    gray = blocks.copy().view(np.uint16) & 0xFFFE
    return _weights(_seven_bits(header), (gray ^ gray >> 1).view(np.uint8), 4)


def _decode_iq2_kl(blocks: np.ndarray) -> np.ndarray:
    scales = 16 * fields(blocks[:, :2], 2) + fields(blocks[:, 2:6], 4, run=4) - 32
    indices = fields(blocks[:, 6:70], 4, run=16) | fields(blocks[:, 70:], 1, run=16) << 4
    return scales[..., None] * _PAIRS[indices].reshape(*scales.shape, -1)


def _decode_q6_0(blocks: np.ndarray) -> np.ndarray:
    top_bits = fields(blocks[:, 2:10], 2, run=8).reshape(-1, 2, 2, 8).swapaxes(1, 2).reshape(-1, 32)
    return leading_scale(blocks) * (fields(blocks[:, 10:], 4, run=16) + 16 * top_bits - 32)


def _decode_q8_k(blocks: np.ndarray) -> np.ndarray:
    return leading_scale(blocks) * blocks[:, 2:].view(np.int8)


def _points(indices: np.ndarray, is_lowered: np.ndarray) -> np.ndarray:
    """Return these points of IQ1_S's grid, each shifted up or down by its constant."""
    quants.IQ1_S.init_grid()
    grid = np.asarray(quants.IQ1_S.grid).reshape(quants.IQ1_S.grid_shape)
    return grid[indices] + quants.IQ1_S.delta * (1 - 2 * is_lowered[..., None])


def _decode_iq1_s(blocks: np.ndarray) -> np.ndarray:
    extra = blocks[:, 4:].copy().view(np.uint16).astype(np.int32)
    indices = blocks[:, :4] | (extra >> np.arange(0, 12, 3) & 7) << 8
    return (2 * (extra >> 12 & 7) + 1)[..., None] * _points(indices, extra >> 15)


def _decode_iq1_m(blocks: np.ndarray) -> np.ndarray:
    extra = fields(blocks[:, 4:6], 4)
    scales = fields(blocks[:, 6:], 4).repeat(2, axis=1)
    return scales[..., None] * _points(blocks[:, :4] | (extra & 7) << 8, extra >> 3)


def _iq1_codec(struct: str) -> Codec:
    return Codec("gguf/ik_grids.h", struct, lambda: codebooks.of_grid(quants.IQ1_S))


def _codebook(bits: int) -> bytes:
    """Return the values, repeated to fill the tables that csrc/formats/gguf/value_indices.h loads."""
    values = _VALUES[bits]
    if bits == 2:
        return codebooks.of_values([*np.tile(values, 4).tolist(), *np.repeat(values, 4).tolist()])
    return codebooks.of_values(values) * ((16 if bits < 5 else 64) >> bits)


def _format(
    name: str, header_bytes: int, groups: Callable[[np.ndarray], _Groups], row_scale: torch.dtype | None = None
) -> Format:
    """Return the format of a type whose block is a header, which `groups` reads, and then 256 indices."""
    bits = int(name[2])

    def decode(blocks: np.ndarray) -> np.ndarray:
        return _weights(groups(blocks[:, :header_bytes]), blocks[:, header_bytes:], bits)

    struct = "".join(word.capitalize() for word in name.split("_"))
    codec = Codec("gguf/ik_rows.h" if row_scale else "gguf/ik_blocks.h", struct, functools.partial(_codebook, bits))
    return block_format(name, codec, 256, header_bytes + 32 * bits, decode, row_scale)


IK_FORMATS = (
    block_format("q6_0", Codec("gguf/ik_integers.h", "Q6_0"), 32, 26, _decode_q6_0),
    _format("iq2_k", 12, _in_block(lambda scales: fields(scales, 4) - 8)),
    _format("iq3_k", 14, _in_block(_signed_odd)),
    _format("iq4_k", 16, _in_block(_six_bits)),
    _format("iq5_k", 16, _in_block(_six_bits)),
    _format("iq6_k", 20, _in_block(lambda scales: scales.view(np.int8))),
    _format("iq2_ks", 6, _iq2_ks, torch.float16),
    _format("iq3_ks", 6, _iq3_ks, torch.float16),
    _format("iq4_ks", 8, _seven_bits, torch.float32),
    _format("iq5_ks", 8, _seven_bits, torch.float32),
    block_format("iq4_kss", Codec("gguf/ik_rows.h", "Iq4Kss", codebooks.iq4), 256, 128, _decode_iq4_kss, torch.float32),
    block_format(
        "iq2_kl",
        Codec("gguf/ik_rows.h", "Iq2Kl", lambda: codebooks.of_values(_PAIRS.T.flatten().tolist())),
        256,
        86,
        _decode_iq2_kl,
        torch.float16,
    ),
    # ik_llama.cpp has these only with their rows interleaved.
    block_format("q8_k_r1", Codec("gguf/ik_integers.h", "Q8KR1"), 256, 258, _decode_q8_k),
    block_format("iq1_s_r1", _iq1_codec("Iq1SR1"), 32, 6, _decode_iq1_s, torch.float16),
    block_format("iq1_m_r1", _iq1_codec("Iq1MR1"), 32, 7, _decode_iq1_m, torch.float16),
)
