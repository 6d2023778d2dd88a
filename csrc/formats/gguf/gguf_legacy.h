// The codecs of GGUF's types with one scale for each block of 32 or 64 columns.
#pragma once

#include "formats/gguf/gguf_block.h"

namespace moe {

// Block: scale, 64 codes of two bits. A word of 16 is transposed, so that each quad has the same two bits of its bytes.
struct Q2_0 : GgufBlock<18> {
  static constexpr Codes kCodes{.max = 3, .zero = 1};
  static constexpr int kBlockSteps = 2;
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    out.copy<uint16_t>(0, stored(source), 2);
    for (int at = 2; at < 18; at += 4) {
      uint32_t word = load<uint32_t>(stored(source) + at);
      uint32_t swap = (word ^ word >> 6) & 0x00cc00cc;
      word ^= swap | swap << 6;
      swap = (word ^ word >> 12) & 0x0000f0f0;
      out.put(at, word ^ (swap | swap << 12));
    }
  }
  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    return bits_of_bytes(block.skip(2 + 8 * step).u32(quad / 4 * 4), quad % 4 * 2, 2);
  }
  static MOE_INLINE F32 scale(Block block, int, int) { return block.f16(0); }
};

// Block: scale, nibbles.
struct Q4_0 : UnchangedBlock<U16s<2>, U32s<16>> {
  static constexpr Codes kCodes{.max = 15, .zero = 8};
  static MOE_INLINE U32 codes(Block block, int, int quad) { return nibble_planes(block.skip(2), quad); }
  static MOE_INLINE F32 scale(Block block, int, int) { return block.f16(0); }
};

// Block: scale, minimum, nibbles.
struct Q4_1 : UnchangedBlock<U16s<4>, U32s<16>> {
  static constexpr Codes kCodes{.max = 15, .zero = 0, .offset = true};
  static MOE_INLINE U32 codes(Block block, int, int quad) { return nibble_planes(block.skip(4), quad); }
  static MOE_INLINE F32 scale(Block block, int, int) { return block.f16(0); }
  static MOE_INLINE F32 offset(Block block, int, int) { return block.f16(2); }
};

// Block: a header of fp16 fields, a word of fifth bits, nibbles. Column c's fifth bit moves from bit c to bit c / 4 of
// byte c % 4, so that one shift lines up those of a quad.
template <int kHeader>
struct FiveBits : GgufBlock<kHeader + 20> {
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    const uint8_t* from = FiveBits::stored(source);
    uint32_t transposed = 0;
    for (int byte = 0; byte < 4; ++byte) {
      uint32_t bits = load<uint32_t>(from + kHeader) >> byte & 0x11111111;
      bits = (bits | bits >> 3) & 0x03030303;
      bits = (bits | bits >> 6) & 0x000f000f;
      transposed |= ((bits | bits >> 12) & 0xff) << 8 * byte;
    }
    out.copy<uint16_t>(0, from, kHeader);
    out.put(kHeader, transposed);
    out.copy<uint32_t>(kHeader + 4, from + kHeader + 4, 16);
  }

  static MOE_INLINE U32 codes(Block block, int, int quad) {
    const U32 fifth = quad < 4 ? block.u32(kHeader) << (4 - quad) : block.u32(kHeader) >> (quad - 4);
    return nibble_planes(block.skip(kHeader + 4), quad) | (fifth & 0x10101010);
  }
  static MOE_INLINE F32 scale(Block block, int, int) { return block.f16(0); }
};

struct Q5_0 : FiveBits<2> {
  static constexpr Codes kCodes{.max = 31, .zero = 16};
};

// The codes are centred on 16, so that sums fit 16 bits. The offset makes up for it.
struct Q5_1 : FiveBits<4> {
  static constexpr Codes kCodes{.max = 31, .zero = 16, .offset = true};
  static MOE_INLINE F32 offset(Block block, int, int) { return multiply_add(block.f16(0), splat(16), block.f16(2)); }
};

// Block: scale, bytes raised by 128.
struct Q8_0 : GgufBlock<34> {
  static constexpr Codes kCodes{.max = 255, .zero = 128};
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    out.copy<uint16_t>(0, stored(source), 2);
    pack_signed_bytes(stored(source) + 2, 32, out, 2);
  }
  static MOE_INLINE U32 codes(Block block, int, int quad) { return block.u32(2 + 4 * quad); }
  static MOE_INLINE F32 scale(Block block, int, int) { return block.f16(0); }
};

}  // namespace moe
