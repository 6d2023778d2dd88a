// The codecs of GGUF's 1- to 3-bit types: 256 columns, whose octets or quads are indices into a grid of points.
//
// The signs of a step are packed into one word in the nibble order of split_nibbles, octet o at bit o of each nibble.
// Where only seven signs of an octet are stored, and the eighth makes their number even, the word's top nibble is free
// for something else.
#pragma once

#include <array>

#include "formats/gguf/gguf_block.h"
#include "formats/gguf/grid_points.h"

namespace moe {

// Maps a byte of signs, in column order, to a word that has them in bit 0 of each nibble.
inline constexpr auto kSignsToNibbles = [] {
  std::array<uint32_t, 256> table{};
  for (int signs = 0; signs < 256; ++signs) {
    for (int column = 0; column < 8; ++column)
      table[signs] |= uint32_t(signs >> column & 1) << (column % 4 * 8 + column / 4 * 4);
  }
  return table;
}();

// Returns a step's word of signs, from four stored octets with `bits` signs each.
MOE_INLINE uint32_t pack_signs(uint32_t stored, int bits) {
  uint32_t word = 0;
  for (int octet = 0; octet < 4; ++octet) word |= kSignsToNibbles[stored >> bits * octet & ((1 << bits) - 1)] << octet;
  return word;
}

// Does the same for seven signs to an octet, and keeps the top nibble.
MOE_INLINE uint32_t pack_seven_signs(uint32_t stored) { return pack_signs(stored, 7) | (stored & 0xf0000000); }

// Returns the word with its top nibble replaced by each octet's eighth sign.
MOE_INLINE U32 with_eighth_signs(U32 word) {
  const U32 seven = word & 0x0fffffff;
  U32 parity = seven ^ seven << 16;
  parity ^= parity << 8;
  parity ^= parity << 4;
  return seven | (parity & 0xf0000000);
}

// Returns an octet's signs, in the top bit of each nibble.
MOE_INLINE U32 signs_of_octet(U32 signs, int octet) { return signs << (3 - octet) & 0x88888888; }

// Returns a group's scale, which in every type is an odd multiple of `block_scale * unit`.
MOE_INLINE F32 odd_scale(F32 block_scale, U32 half, float unit) { return block_scale * unit * to_float(2 * half + 1); }

// Block: scale; for each step 4 indices and a word of signs and group scale.
struct Iq2Xxs : GgufBlock<66>, BoundByLookUps {
  static constexpr Codes kCodes{.max = 86, .zero = 43};
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    out.copy<uint16_t>(0, stored(source), 2);
    for (int at = 2; at < 66; at += 8) {
      out.copy<uint32_t>(at, stored(source) + at, 4);
      out.put(at + 4, pack_seven_signs(load<uint32_t>(stored(source) + at + 4)));
    }
  }
  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    const Block step_fields = block.skip(2 + 8 * step);
    return Grid<8, 8>::codes(block, {step_fields}, signs_of_octet(with_eighth_signs(step_fields.u32(4)), quad / 2),
                             quad);
  }
  static MOE_INLINE F32 scale(Block block, int step, int) {
    return odd_scale(block.f16(0), block.u32(6 + 8 * step) >> 28, 0.125f);
  }
};

// Block: scale; for each step 4 indices and a word of signs and the indices' ninth bits; 16 group scales.
struct Iq2Xs : GgufBlock<74>, BoundByLookUps {
  static constexpr Codes kCodes{.max = 86, .zero = 43, .group = 16};
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    out.copy<uint16_t>(0, stored(source), 2);
    for (int at = 2; at < 66; at += 8) {
      uint32_t indices = 0;
      uint32_t word = 0;
      for (int octet = 0; octet < 4; ++octet) {
        const uint32_t entry = load<uint16_t>(stored(source) + at + 2 * octet);
        indices |= (entry & 255) << 8 * octet;
        word |= (kSignsToNibbles[entry >> 9] | (entry & 0x100) << 20) << octet;
      }
      out.put(at, indices);
      out.put(at + 4, word);
    }
    out.copy<uint8_t>(66, stored(source) + 66, 8);
  }
  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    const Block step_fields = block.skip(2 + 8 * step);
    const GridIndices indices{step_fields, step_fields.u32(4), 28, 1};
    return Grid<9, 8>::codes(block, indices, signs_of_octet(with_eighth_signs(step_fields.u32(4)), quad / 2), quad);
  }
  static MOE_INLINE F32 scale(Block block, int step, int group) {
    return odd_scale(block.f16(0), nibbles(block.u8(66 + step), group), 0.125f);
  }
};

// Block: scale, 32 indices, 8 words of signs, the indices' top two bits, 16 group scales.
struct Iq2S : GgufBlock<82>, BoundByLookUps {
  static constexpr Codes kCodes{.max = 86, .zero = 43, .group = 16};
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    out.copy<uint16_t>(0, stored(source), 2);
    out.copy<uint32_t>(2, stored(source) + 2, 32);
    for (int at = 34; at < 66; at += 4) out.put(at, pack_signs(load<uint32_t>(stored(source) + at), 8));
    out.copy<uint8_t>(66, stored(source) + 66, 16);
  }
  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    const GridIndices indices{block.skip(2 + 4 * step), block.u8(66 + step), 0, 2};
    return Grid<10, 8>::codes(block, indices, signs_of_octet(block.u32(34 + 4 * step), quad / 2), quad);
  }
  static MOE_INLINE F32 scale(Block block, int step, int group) {
    return odd_scale(block.f16(0), nibbles(block.u8(74 + step), group), 0.125f);
  }
};

// Block: scale, 64 indices, 8 words of signs and group scale.
struct Iq3Xxs : GgufBlock<98>, BoundByLookUps {
  static constexpr Codes kCodes{.max = 124, .zero = 62};
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    out.copy<uint16_t>(0, stored(source), 2);
    out.copy<uint32_t>(2, stored(source) + 2, 64);
    for (int at = 66; at < 98; at += 4) out.put(at, pack_seven_signs(load<uint32_t>(stored(source) + at)));
  }
  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    const U32 signs = signs_of_octet(with_eighth_signs(block.u32(66 + 4 * step)), quad / 2);
    return Grid<8, 4>::codes(block, {block.skip(2 + 8 * step + quad / 4 * 4)}, signs, quad);
  }
  static MOE_INLINE F32 scale(Block block, int step, int) {
    return odd_scale(block.f16(0), block.u32(66 + 4 * step) >> 28, 0.25f);
  }
};

// Block: scale, 64 indices, their ninth bits, 8 words of signs, 8 group scales.
struct Iq3S : GgufBlock<110>, BoundByLookUps {
  static constexpr Codes kCodes{.max = 30, .zero = 15};
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    out.copy<uint16_t>(0, stored(source), 2);
    out.copy<uint32_t>(2, stored(source) + 2, 64);
    out.copy<uint8_t>(66, stored(source) + 66, 8);
    for (int at = 74; at < 106; at += 4) out.put(at, pack_signs(load<uint32_t>(stored(source) + at), 8));
    out.copy<uint32_t>(106, stored(source) + 106, 4);
  }
  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    const GridIndices indices{block.skip(2 + 8 * step + quad / 4 * 4), block.u8(66 + step), quad / 4 * 4, 1};
    return Grid<9, 4>::codes(block, indices, signs_of_octet(block.u32(74 + 4 * step), quad / 2), quad);
  }
  static MOE_INLINE F32 scale(Block block, int step, int) {
    return odd_scale(block.f16(0), block.u32(106) >> 4 * step & 15, 1);
  }
};

// Returns bit `position` in the top bit of each nibble. The 1-bit types have no signs, and in their place this bit
// moves a whole octet up or down by an eighth.
MOE_INLINE U32 shift_of_octet(U32 bits, int position) {
  return (U32)((I32)(bits << (31 - position)) >> 31) & 0x88888888;
}

// Block: scale, 32 indices, and for each step their top three bits, a 3-bit group scale and the shift.
struct Iq1S : UnchangedBlock<U16s<2>, U32s<32>, U16s<16>>, BoundByLookUps {
  static constexpr Codes kCodes{.max = 18, .zero = 9};
  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    const U32 extra = block.u16(34 + 2 * step);
    return Grid<11, 8>::codes(block, {block.skip(2 + 4 * step), extra, 0, 3}, shift_of_octet(extra, 15), quad);
  }
  static MOE_INLINE F32 scale(Block block, int step, int) {
    return odd_scale(block.f16(0), block.u16(34 + 2 * step) >> 12 & 7, 0.125f);
  }
};

// Block: 32 indices; a nibble for each, with its top three bits and its shift; the scale, which GGUF scatters over the
// top nibbles of four fields; the low two bits of 16 group scales; their third bits.
struct Iq1M : GgufBlock<56>, BoundByLookUps {
  static constexpr Codes kCodes{.max = 18, .zero = 9, .group = 16};
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    out.copy<uint32_t>(0, stored(source), 32);
    out.copy<uint16_t>(32, stored(source) + 32, 16);
    uint32_t scale = 0;
    uint32_t low = 0;
    uint32_t third = 0;
    for (int field = 0; field < 4; ++field) {
      const uint32_t bits = load<uint16_t>(stored(source) + 48 + 2 * field);
      scale |= bits >> 12 << 4 * field;
      for (int group = 0; group < 4; ++group) {
        low |= (bits >> 3 * group & 3) << 2 * (4 * field + group);
        third |= (bits >> (3 * group + 2) & 1) << (4 * field + group);
      }
    }
    out.put(48, uint16_t(scale));
    out.put(50, low);
    out.put(54, uint16_t(third));
  }
  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    const U32 extra = block.u16(32 + 2 * step);
    return Grid<11, 8>::codes(block, {block.skip(4 * step), extra, 0, 4}, shift_of_octet(extra, 3 + quad / 2 * 4),
                              quad);
  }
  static MOE_INLINE F32 scale(Block block, int step, int group) {
    const int index = 2 * step + group;
    return odd_scale(block.f16(48), (block.u32(50) >> 2 * index & 3) | (block.u16(54) >> index & 1) << 2, 0.125f);
  }
};

}  // namespace moe
