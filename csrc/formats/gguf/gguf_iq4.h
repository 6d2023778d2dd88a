// The codecs of GGUF's IQ4 types, whose nibbles index 16 unevenly spaced values.
#pragma once

#include "formats/gguf/gguf_block.h"

namespace moe {

inline constexpr Codes kIq4Codes{.max = 240, .zero = 127};

// Block: scale, nibbles.
struct Iq4Nl : UnchangedBlock<U16s<2>, U32s<16>> {
  static constexpr Codes kCodes = kIq4Codes;
  static MOE_INLINE U32 codes(Block block, int, int quad) { return block.look_up(nibble_planes(block.skip(2), quad)); }
  static MOE_INLINE F32 scale(Block block, int, int) { return block.f16(0); }
};

// Block: the scale of the scales, 8 scales of 6 bits (the top two bits, then nibbles), nibbles.
struct Iq4Xs : UnchangedBlock<U16s<4>, U32s<132>> {
  static constexpr Codes kCodes = kIq4Codes;
  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    return block.look_up(nibble_planes(block.skip(8 + 16 * step), quad));
  }
  static MOE_INLINE F32 scale(Block block, int step, int) {
    const U32 six_bits = (block.u32(4) >> 4 * step & 15) | (block.u16(2) >> 2 * step & 3) << 4;
    return block.f16(0) * to_float((I32)six_bits - 32);
  }
};

}  // namespace moe
