"""ik_llama.cpp's `_R4`, `_R8` and `_R16` types, as the places where they store the bits of a plain block.

A field's order names the bits of a position within it, from the highest to the lowest. A digit is that bit of the
column, `r` is a bit of the row, and `b` a bit of the position within a number. So "3210 4 bb" has the columns 0 to 15
in the low nibbles of 16 bytes, and the columns 16 to 31 in the high ones. Spaces only help the eye.
"""

import numpy as np

from moe_plugin.core.formats.floats import FLOAT_FORMATS
from moe_plugin.core.formats.gguf_types import GGUF_FORMATS
from moe_plugin.core.formats.ik_types import IK_FORMATS
from moe_plugin.core.formats.interleaving import NO_BIT, Interleaving


def _field(offset: int, stored: str, plain: str | None = None) -> np.ndarray:
    """Return `Interleaving.sources` for the field that is stored at that byte. By default only its rows move."""
    plain = "r" * stored.count("r") + (plain or stored).replace("r", "")
    stored_axes = _axes(stored)
    positions = 8 * offset + np.arange(2 ** len(stored_axes)).reshape([2] * len(stored_axes))
    bits = positions.transpose([stored_axes.index(axis) for axis in _axes(plain)]).reshape(2 ** stored.count("r"), -1)
    return np.stack([bits, np.full_like(bits, NO_BIT)], axis=2)


def _axes(order: str) -> list[tuple[str, int]]:
    """Return each letter of an order, with how often it has come before."""
    return [(letter, order[:index].count(letter)) for index, letter in enumerate(order) if letter != " "]


def _split(field: np.ndarray, *counts: int) -> np.ndarray:
    """Return a field with further axes of these sizes, between its rows and its bits."""
    return field.reshape(len(field), *counts, -1, 2)


def _joined(*parts: np.ndarray) -> np.ndarray:
    """Return the field that has, for each index of the parts' further axes, their bits in turn."""
    return _split(np.concatenate(parts, axis=-2))


def _scales_and_minimums() -> np.ndarray:
    """Return the 12 bytes of Q4_K and Q5_K. `m` tells a minimum from a scale."""
    low = _split(_field(32, "765 rr m bb", "7 m 65 bb"), 2, 8)
    high = _split(_field(16, "65 rr 7 m b", "7 m 65 b"), 2, 8)
    return _joined(_joined(low[:, 0], high[:, 0], high[:, 1]), _joined(low[:, 1, :4], low[:, 1, 4:]))


def _signs(gray: np.ndarray) -> np.ndarray:
    """Return runs of seven signs. Each but the first is the difference between two neighbours of the stored bits."""
    signs = gray.copy()
    signs[..., 1:, 1] = gray[..., :-1, 0]
    return signs


def _signs_and_scales() -> np.ndarray:
    """Return a word for each 32 columns of IQ2_XXS and IQ3_XXS. A stored byte has a bit of the scale, and 7 signs."""
    octets = _split(_field(8, "765 rr 43 bbb"), 8, 4)
    return _joined(_split(_signs(octets[..., 1:, :]), 8), octets[..., 0, :])


def _indices_and_signs() -> np.ndarray:
    """Return the 16 bits for each 8 columns of IQ2_XS."""
    octets = _split(_field(8, "765 rr 43 bbbb"), 32)
    return _joined(octets[..., :9, :], _signs(octets[..., 9:, :]))


_FORMATS = {format.name: format for format in (*FLOAT_FORMATS, *GGUF_FORMATS, *IK_FORMATS)}


def _type(format_name: str, *fields: np.ndarray) -> Interleaving:
    """Return the type whose plain block has these fields, in this order."""
    return Interleaving(_FORMATS[format_name], _joined(*fields))


_SCALE = _field(0, "rr bbbb")
_SCALE_OF_EIGHT = _field(0, "rrr bbbb")
_SECOND_SCALE = _field(8, "rr bbbb")
_SHIFTS = _field(8, "4 rr 765", "7654")
# Stored orders.
_NIBBLES = "765 24 rr 10 3 bb"
_STEP_BYTES = "765 rr bbb"
_OCTET_BYTES = "765 rr 43 bbb"
_SCALE_NIBBLES = "654 rr 7 bb"
_SCALE_TOPS = "54 rr 76 b"
# Plain orders.
_RUNS_OF_16 = "765 3210 4 bb"
_RUNS_OF_32 = "76 43210 5 bb"
_TOP_BITS = "43210 765"
# Both orders.
_TWO_BITS = ("7654 rr 10 32 b", "7 43210 65 b")
_THIRD_BITS = ("765 rr 10 432", _TOP_BITS)
_FIFTH_BITS = ("765 rr 10 243", _TOP_BITS)
_BLOCK_NIBBLES = ("24 rr 10 3 bb", "3210 4 bb")
_NIBBLES_OF_EIGHT = ("32 rrr 10 4 bb", "3210 4 bb")
_SIX_BIT_HEADER = (_SCALE, _SHIFTS, _field(16, _SCALE_TOPS, "7654 b"), _field(32, _SCALE_NIBBLES, "7654 bb"))

INTERLEAVED = {
    "bf16_r16": _type("bf16", _field(0, "rrrr 0 bbbb")),
    "q4_0_r8": _type("q4_0", _SCALE_OF_EIGHT, _field(16, *_NIBBLES_OF_EIGHT)),
    "q5_0_r4": _type("q5_0", _SCALE, _field(8, "rr 10 324", "43210"), _field(24, *_BLOCK_NIBBLES)),
    "q6_0_r4": _type("q6_0", _SCALE, _field(8, "4 rr 10 32 b", "210 34 b"), _field(40, *_BLOCK_NIBBLES)),
    "q8_0_r8": _type("q8_0", _SCALE_OF_EIGHT, _field(16, "432 rrr 10 bbb")),
    "mxfp4_r8": _type("gguf_mxfp4", _field(0, "rrr bbb"), _field(8, *_NIBBLES_OF_EIGHT)),
    "q2_k_r4": _type("q2_k", _field(16, "7654 rr bbb"), _field(80, *_TWO_BITS), _SCALE, _SECOND_SCALE),
    "q3_k_r4": _type(
        "q3_k",
        _field(56, *_THIRD_BITS),
        _field(184, *_TWO_BITS),
        _field(24, _SCALE_NIBBLES),
        _field(8, _SCALE_TOPS),
        _SCALE,
    ),
    "q4_k_r4": _type("q4_k", _SCALE, _SECOND_SCALE, _scales_and_minimums(), _field(64, _NIBBLES, _RUNS_OF_32)),
    "q5_k_r4": _type(
        "q5_k",
        _SCALE,
        _SECOND_SCALE,
        _scales_and_minimums(),
        _field(64, "765 rr 10 423", _TOP_BITS),
        _field(192, _NIBBLES, _RUNS_OF_32),
    ),
    "q6_k_r4": _type(
        "q6_k",
        _field(328, _NIBBLES, "75 43210 6 bb"),
        _field(72, "7654 rr 10 23 b", "7 43210 65 b"),
        _field(8, "7654 rr bbb"),
        _SCALE,
    ),
    "q8_k_r8": _type("q8_k_r1", _SCALE_OF_EIGHT, _field(16, "765432 rrr 10 bbb")),
    "iq1_s_r4": _type("iq1_s_r1", _field(0, "43 rr bbb"), _field(16, "rr bbbb")),
    "iq1_m_r4": _type("iq1_m_r1", _field(0, "43 rr bbb"), _field(16, "4 rr bbb"), _field(24, "rr bbb")),
    "iq2_xxs_r4": _type(
        "iq2_xxs", _SCALE, _joined(_split(_field(136, _OCTET_BYTES), 8), _split(_signs_and_scales(), 8))
    ),
    "iq2_xs_r4": _type("iq2_xs", _SCALE, _indices_and_signs(), _field(264, _STEP_BYTES)),
    "iq2_s_r4": _type(
        "iq2_s",
        _SCALE,
        _field(8, _OCTET_BYTES),
        _field(168, _OCTET_BYTES),
        _field(136, _STEP_BYTES),
        _field(296, _STEP_BYTES),
    ),
    "iq3_xxs_r4": _type("iq3_xxs", _SCALE, _field(136, "765 rr 432 bbb"), _signs_and_scales()),
    "iq3_s_r4": _type(
        "iq3_s",
        _SCALE,
        _field(8, "765 324 rr bbb", "765432 bbb"),
        _field(264, _STEP_BYTES),
        _field(296, "765 rr 10 432", "76543210"),
        _field(424, "65 rr 7 bb", "765 bb"),
    ),
    "iq4_nl_r4": _type("iq4_nl", _SCALE, _field(8, *_BLOCK_NIBBLES)),
    "iq4_xs_r8": _type(
        "iq4_xs",
        _SCALE_OF_EIGHT,
        _field(16, "5 rrr 76 b", "765 b"),
        _field(32, "65 rrr 7 bb", "765 bb"),
        _field(64, "76543 rrr 10 2 bb", _RUNS_OF_16),
    ),
    "iq2_k_r4": _type("iq2_k", _SCALE, _SHIFTS, _field(16, _SCALE_NIBBLES, "7654 bb"), _field(48, *_TWO_BITS)),
    "iq3_k_r4": _type(
        "iq3_k",
        _SCALE,
        _SHIFTS,
        _field(16, "4 rr 765", "7654"),
        _field(24, _SCALE_NIBBLES, "7654 bb"),
        _field(56, *_TWO_BITS),
        _field(312, *_THIRD_BITS),
    ),
    "iq4_k_r4": _type("iq4_k", *_SIX_BIT_HEADER, _field(64, _NIBBLES, _RUNS_OF_16)),
    "iq5_k_r4": _type("iq5_k", *_SIX_BIT_HEADER, _field(64, _NIBBLES, _RUNS_OF_32), _field(576, *_FIFTH_BITS)),
    "iq4_ks_r4": _type("iq4_ks", _field(0, _STEP_BYTES), _field(32, _NIBBLES, _RUNS_OF_16)),
    "iq5_ks_r4": _type("iq5_ks", _field(0, _STEP_BYTES), _field(32, _NIBBLES, _RUNS_OF_32), _field(544, *_FIFTH_BITS)),
}
