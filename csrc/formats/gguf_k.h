// GGUF's K-quants: 256 columns under an fp16 scale, with a small integer scale for each group.
#pragma once

#include "formats/gguf_block.h"

namespace moe {

// In 64 bytes, four steps share each run of 32, two bits to a step.
MOE_INLINE U32 two_bits(Block bits, int step, int quad, int to = 0) {
  return bits_of_bytes(bits.skip(32 * (step >> 2)).u32(4 * quad), 2 * (step & 3), 2, to);
}

// 16 pairs of 4-bit scale and minimum, 2-bit codes, the scale of the scales and that of the minimums.
struct Q2_K : UnchangedBlock<U8s<16>, U32s<64>, U16s<4>> {
  static constexpr Codes kCodes{.max = 3, .zero = 0, .group = 16, .offset = true};
  static MOE_INLINE U32 codes(Block block, int step, int quad) { return two_bits(block.skip(16), step, quad); }
  static MOE_INLINE F32 scale(Block block, int step, int group) {
    return block.f16(80) * to_float(block.u8(2 * step + group) & 15);
  }
  static MOE_INLINE F32 offset(Block block, int step, int group) {
    return -block.f16(82) * to_float(block.u8(2 * step + group) >> 4);
  }
};

// Third bits, 2-bit codes, 16 scales of 6 bits (nibbles, then the top two bits), their scale.
struct Q3_K : UnchangedBlock<U32s<96>, U8s<12>, U16s<2>> {
  static constexpr Codes kCodes{.max = 7, .zero = 4, .group = 16};
  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    return two_bits(block.skip(32), step, quad) | bits_of_bytes(block.u32(4 * quad), step, 1, 2);
  }
  static MOE_INLINE F32 scale(Block block, int step, int group) {
    const int index = 2 * step + group;
    const U32 low = block.u8(96 + (index & 7)) >> 4 * (index >> 3) & 15;
    const U32 high = block.u8(104 + (index & 3)) >> 2 * (index >> 2) & 3;
    return block.f16(108) * to_float((I32)(low | high << 4) - 32);
  }
};

// The scale of the scales, that of the minimums, 8 pairs of 6 bits each, `kHighBytes` of fifth bits, nibbles.
template <int kHighBytes>
struct ScalesAndMinimums : UnchangedBlock<U16s<4>, U8s<12>, U32s<kHighBytes + 128>> {
  // Steps 0-3 have a byte each. Steps 4-7 have a nibble, and the two spare bits of those bytes.
  static MOE_INLINE F32 six_bits(Block block, int step, int which) {
    const U32 byte = block.u8(4 + 4 * which + (step & 3));
    const U32 value = step < 4 ? byte & 63 : (block.u8(8 + step) >> 4 * which & 15) | (byte >> 2 & 48);
    return block.f16(2 * which) * to_float(value);
  }
  static MOE_INLINE U32 low_bits(Block block, int step, int quad) {
    return nibbles(block.skip(16 + kHighBytes + 32 * (step >> 1)).u32(4 * quad), step & 1);
  }
  static MOE_INLINE F32 scale(Block block, int step, int) { return six_bits(block, step, 0); }
};

struct Q4_K : ScalesAndMinimums<0> {
  static constexpr Codes kCodes{.max = 15, .zero = 0, .offset = true};
  static MOE_INLINE U32 codes(Block block, int step, int quad) { return low_bits(block, step, quad); }
  static MOE_INLINE F32 offset(Block block, int step, int) { return -six_bits(block, step, 1); }
};

// Centred on 16, so that sums fit 16 bits. The offset makes up for it.
struct Q5_K : ScalesAndMinimums<32> {
  static constexpr Codes kCodes{.max = 31, .zero = 16, .offset = true};
  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    return low_bits(block, step, quad) | bits_of_bytes(block.u32(16 + 4 * quad), step, 1, 4);
  }
  static MOE_INLINE F32 offset(Block block, int step, int) {
    return multiply_add(six_bits(block, step, 0), splat(16), -six_bits(block, step, 1));
  }
};

// Nibbles, top two bits, 16 signed scales, their scale.
struct Q6_K : UnchangedBlock<U32s<192>, U8s<16>, U16s<2>> {
  static constexpr Codes kCodes{.max = 63, .zero = 32, .group = 16};
  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    const U32 low = nibbles(block.skip(64 * (step >> 2) + 32 * (step & 1)).u32(4 * quad), step >> 1 & 1);
    return low | two_bits(block.skip(128), step, quad, 4);
  }
  static MOE_INLINE F32 scale(Block block, int step, int group) {
    return block.f16(208) * to_float(block.i8(192 + 2 * step + group));
  }
};

}  // namespace moe
