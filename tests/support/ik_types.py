"""ik_llama.cpp's types, and Q2_0, decoded a column at a time from their layouts. The gguf package has none of them.

Each decoder takes the bytes of many blocks as `b[offset]`, and gives the value of column `c` in them all.
"""

import numpy as np
from gguf.quants import IQ1_S


def _running_sum(first, steps):
    return np.cumsum([first, *(int(step, 36) for step in steps)])


# The lowest value, and the distance to each next one in base 36. IQ6_K's are those of a cubic, rounded.
TWO = _running_sum(-31, "ieg")
THREE = _running_sum(-63, "nhdbcfj")
FOUR = _running_sum(-127, "nligedcbccdfgko")
FIVE = _running_sum(-126, "cbb999877766666566666778899aacc")
SIX = np.rint(np.polyval([0.0011972, -0.11218, 6.2568, -127], np.arange(64)))
# The cells of an 8 x 8 board that IQ2_KL uses, a row to a byte.
PAIRS = np.argwhere(
    np.unpackbits(np.frombuffer(bytes.fromhex("24a976b17c3ed524"), np.uint8), bitorder="little").reshape(8, 8)
)


def bits(b, offset, first, count):
    return b[offset + first // 8] >> first % 8 & 2**count - 1


def half(b):
    return (b[0] + 256 * b[1]).astype(np.uint16).view(np.float16).astype(float)


def two_bits(b, offset, c):
    return bits(b, offset + c // 128 * 32 + c % 32, c // 32 % 4 * 2, 2)


def top_bit(b, offset, c):
    return bits(b, offset + c % 32, c // 32, 1)


def nibble(b, offset, c, run):
    return bits(b, offset + c // (2 * run) * run + c % run, c // run % 2 * 4, 4)


def three(b, offset, c):
    return THREE[two_bits(b, offset, c) + 4 * top_bit(b, offset + 64, c)]


def five(b, offset, c):
    return FIVE[nibble(b, offset, c, 32) + 16 * top_bit(b, offset + 128, c)]


def q2_0(b, c):
    return half(b) * (bits(b, 2, 2 * c, 2) - 1)


def q6_0(b, c):
    return half(b) * (nibble(b, 10, c, 16) + 16 * bits(b, 2 + c % 8, c // 8 % 2 * 4 + c // 16 * 2, 2) - 32)


def iq2_k(b, c):
    return half(b) * (bits(b, 4, c // 16 * 4, 4) - 8) * (TWO[two_bits(b, 12, c)] + 5 * bits(b, 2, c // 16, 1))


def iq3_k(b, c):
    scale = (2 * bits(b, 6, c // 16 * 4, 4) + 1) * (-1) ** bits(b, 4, c // 16, 1)
    return half(b) * scale * (three(b, 14, c) + 4 * bits(b, 2, c // 16, 1))


def six_bit_scale(b, c):
    return half(b) * (bits(b, 8, c // 16 * 4, 4) + 16 * bits(b, 4, c // 16 * 2, 2) - 32)


def iq4_k(b, c):
    return six_bit_scale(b, c) * (FOUR[nibble(b, 16, c, 16)] + 4 * bits(b, 2, c // 16, 1))


def iq5_k(b, c):
    return six_bit_scale(b, c) * (five(b, 16, c) + 2 * bits(b, 2, c // 16, 1))


def iq6_k(b, c):
    value = SIX[nibble(b, 20, c, 32) + 16 * two_bits(b, 148, c)] + bits(b, 2, c // 16, 1)
    return half(b) * b[4 + c // 16].astype(np.int8) * value


def iq2_ks(b, c):
    scale = bits(b, 2, c // 32 * 4, 4) + 16 * bits(b, 1, c // 32, 1) - 16
    return scale * (TWO[two_bits(b, 6, c)] + 5 * bits(b, 0, c // 32, 1))


def iq3_ks(b, c):
    scale = nibble(b, 2, c // 32, 4) + 16 * bits(b, 0, c // 32, 1) - 16
    return scale * (three(b, 6, c) + 4 * bits(b, 1, c // 32, 1))


def iq4_ks(b, c):
    return (b[c // 32] // 2 * 2 - 127) * (FOUR[nibble(b, 8, c, 16)] + b[c // 32] % 2 * 4)


def iq5_ks(b, c):
    return (b[c // 32] // 2 * 2 - 127) * (five(b, 8, c) + b[c // 32] % 2 * 2)


def iq4_kss(b, c):
    start = c // 32 * 16
    byte = sum(b[start + 2 * field] % 2 << field for field in range(8))
    field = b[start + c % 16 // 2 * 2] // 2 * 2 + 256 * b[start + c % 16 // 2 * 2 + 1]
    index = (field ^ field // 2) >> c % 2 * 8 + c // 16 % 2 * 4 & 15
    return (byte // 2 * 2 - 127) * (FOUR[index] + byte % 2 * 4)


def iq2_kl(b, c):
    index = nibble(b, 6, c // 2, 16) + 16 * bits(b, 70 + c // 2 % 16, c // 32, 1)
    return (nibble(b, 2, c // 32, 4) + 16 * bits(b, 0, c // 32 * 2, 2) - 32) * THREE[PAIRS[index, c % 2]]


def q8_k_r1(b, c):
    return half(b) * b[2 + c].astype(np.int8)


def point(index, c, is_lowered):
    IQ1_S.init_grid()
    return IQ1_S.grid.reshape(2048, 8)[index, c % 8] + np.where(is_lowered, -0.125, 0.125)


def iq1_s_r1(b, c):
    extra = b[4] + 256 * b[5]
    return (2 * bits(b, 5, 4, 3) + 1) * point(b[c // 8] + 256 * (extra >> c // 8 * 3 & 7), c, b[5] >= 128)


def iq1_m_r1(b, c):
    index = b[c // 8] + 256 * bits(b, 4, c // 8 * 4, 3)
    return bits(b, 6, c // 16 * 4, 4) * point(index, c, bits(b, 4, c // 8 * 4 + 3, 1))


def trellis(index, position):
    state = index.astype(np.int64) + 4096
    state = state * pow(0xCBAC1FED, position + 1, 2**32) % 2**32
    return sum(state >> shift & 63 for shift in (0, 8, 16, 24)) - 126


def iq1_kt(b, c):
    index = b[8 + c // 8] + 256 * nibble(b, 40, c // 8, 16) + 4096 * bits(b, c // 32, 4 + c // 8 % 4, 1)
    return FOUR[b[c // 32] % 16] * trellis(index, c % 8)


def of_whole_index(b, c):
    return trellis(b[4 + c // 8 * 2] + 256 * b[5 + c // 8 * 2], c % 8)


def iq2_kt(b, c):
    return 1.05 * FOUR[nibble(b, 0, c // 32, 4)] * of_whole_index(b, c)


def iq3_kt(b, c):
    return 1.01 * nibble(b, 0, c // 32, 4) * abs(of_whole_index(b, c)) * (-1) ** top_bit(b, 68, c)


def iq4_kt(b, c):
    byte, *others = b[c // 32 * 4 :][:4]
    top = (others[0] + 256 * others[1] + 65536 * others[2]) >> c // 4 % 8 * 3 & 7
    index = b[32 + c // 4] + 256 * nibble(b, 96, c // 4, 32) + 4096 * top + 32768 * (byte % 2)
    return (byte // 2 - 64) * trellis(index, c % 4)


# A block's columns and bytes, the type of the scale before a row if there is one, and the decoder.
TYPES = {
    "q2_0": (64, 18, None, q2_0),
    "q6_0": (32, 26, None, q6_0),
    "iq2_k": (256, 76, None, iq2_k),
    "iq3_k": (256, 110, None, iq3_k),
    "iq4_k": (256, 144, None, iq4_k),
    "iq5_k": (256, 176, None, iq5_k),
    "iq6_k": (256, 212, None, iq6_k),
    "iq2_ks": (256, 70, np.float16, iq2_ks),
    "iq3_ks": (256, 102, np.float16, iq3_ks),
    "iq4_ks": (256, 136, np.float32, iq4_ks),
    "iq5_ks": (256, 168, np.float32, iq5_ks),
    "iq4_kss": (256, 128, np.float32, iq4_kss),
    "iq2_kl": (256, 86, np.float16, iq2_kl),
    "q8_k_r1": (256, 258, None, q8_k_r1),
    "iq1_s_r1": (32, 6, np.float16, iq1_s_r1),
    "iq1_m_r1": (32, 7, np.float16, iq1_m_r1),
    "iq1_kt": (256, 56, np.float32, iq1_kt),
    "iq2_kt": (256, 68, np.float32, iq2_kt),
    "iq3_kt": (256, 100, np.float32, iq3_kt),
    "iq4_kt": (256, 128, np.float32, iq4_kt),
}


def dequantize(data, name):
    """From rows of bytes to float64."""
    columns, size, row_scale, decode = TYPES[name]
    prefix = np.dtype(row_scale).itemsize if row_scale else 0
    by_offset = np.ascontiguousarray(data[..., prefix:].reshape(-1, size).T, np.int32)
    values = np.stack([decode(by_offset, column) for column in range(columns)], axis=1).reshape(*data.shape[:-1], -1)
    return values * (data[..., :prefix].copy().view(row_scale).astype(float) if row_scale else 1)
