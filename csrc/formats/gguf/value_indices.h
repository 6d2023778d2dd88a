// The 256 indices of a block of ik_llama.cpp's types, each of which picks a value from a small, unevenly spaced table.
//
// GGUF spreads a step over the block, and packing brings it together, so that every shift is a constant. A step is a
// word for each bit of its indices, and a quad takes the same bits from every byte of a word.
#pragma once

#include "formats/gguf/gguf_block.h"

namespace moe {

// Looks up bytes in a table of 32 values. `low` has four bits of each index, and the fifth is bit `bit` of the same
// byte of `fifth`.
MOE_INLINE U32 look_up_32(const uint8_t* table, U32 low, U32 fifth, int bit) {
  return choose_bytes(move_bits(fifth, bit, 7), look_up_bytes(table + 16, low), look_up_bytes(table, low));
}

// Packs and looks up indices of kBits. Each has a block's kBytes, `pack(from, out, step)` and `values(block, step,
// quad)`.
template <int kBits>
struct ValueIndices;

// A nibble holds two indices. The codebook has a table for its low one, and a table for its high one.
template <>
struct ValueIndices<2> {
  static constexpr int kBytes = 64;
  static constexpr Codes kCodes{.max = 48, .zero = 31};
  static constexpr float kShift = 5;

  static MOE_INLINE void pack(const uint8_t* from, BlockWriter out, int step) {
    uint32_t words[2] = {};
    for (int quad = 0; quad < 8; ++quad) words[quad / 4] |= stored_two_bits(from, step, quad) << quad % 4 * 2;
    for (int word = 0; word < 2; ++word) out.put(8 * step + 4 * word, words[word]);
  }
  static MOE_INLINE U32 values(Block block, int step, int quad) {
    const U32 both = nibbles(block.skip(8 * step).u32(quad / 4 * 4), quad / 2 % 2);
    return look_up_bytes(block.layout->codebook + quad % 2 * 16, both);
  }
};

// Six quads have three bits of a nibble each. The last two share the fourth bits, which the codebook ignores.
template <>
struct ValueIndices<3> {
  static constexpr int kBytes = 96;
  static constexpr Codes kCodes{.max = 110, .zero = 63};
  static constexpr float kShift = 4;

  static MOE_INLINE void pack(const uint8_t* from, BlockWriter out, int step) {
    uint32_t words[4] = {};
    for (int quad = 0; quad < 8; ++quad) {
      const uint32_t indices = stored_two_bits(from, step, quad) | stored_bits(from + 64 + 4 * quad, step, 1) << 2;
      words[quad / 2] |= indices << quad % 2 * 4;
    }
    for (int word = 0; word < 3; ++word)
      out.put(12 * step + 4 * word, words[word] | (words[3] << (3 - word) & 0x88888888));
  }
  static MOE_INLINE U32 values(Block block, int step, int quad) {
    const Block words = block.skip(12 * step);
    const auto fourth_bits = [&](int word) { return (words.u32(4 * word) & 0x88888888) >> (3 - word); };
    const U32 both = quad < 6 ? words.u32(quad / 2 * 4) : fourth_bits(0) | fourth_bits(1) | fourth_bits(2);
    return block.look_up(nibbles(both, quad % 2));
  }
};

// The nibbles stay as GGUF stores them.
template <>
struct ValueIndices<4> {
  static constexpr int kBytes = 128;
  static constexpr Codes kCodes{.max = 240, .zero = 127};
  static constexpr float kShift = 4;

  static MOE_INLINE void pack(const uint8_t* from, BlockWriter out, int step) {
    out.copy<uint32_t>(16 * step, from + 16 * step, 16);
  }
  static MOE_INLINE U32 values(Block block, int step, int quad) {
    return block.look_up(nibble_planes(block.skip(16 * step), quad));
  }
};

// Four words of nibbles, then a word for each further bit, with quad q at bit q of its bytes.
template <int kBits>
  requires(kBits == 5 || kBits == 6)
struct ValueIndices<kBits> {
  static constexpr int kBytes = 32 * kBits;
  static constexpr Codes kCodes{.max = kBits == 5 ? 247 : 248, .zero = kBits == 5 ? 126 : 127};
  static constexpr float kShift = kBits == 5 ? 2 : 1;

  static MOE_INLINE void pack(const uint8_t* from, BlockWriter out, int step) {
    uint32_t words[6] = {};
    for (int quad = 0; quad < 8; ++quad) {
      words[quad / 2] |= stored_bits(from + step / 2 * 32 + 4 * quad, step % 2 * 4, 4) << quad % 2 * 4;
      const uint32_t high =
          kBits == 5 ? stored_bits(from + 128 + 4 * quad, step, 1) : stored_two_bits(from + 128, step, quad);
      for (int bit = 0; bit < kBits - 4; ++bit) words[4 + bit] |= (high >> bit & 0x01010101) << quad;
    }
    for (int word = 0; word < kBits; ++word) out.put(4 * (kBits * step + word), words[word]);
  }
  static MOE_INLINE U32 values(Block block, int step, int quad) {
    const Block words = block.skip(4 * kBits * step);
    const uint8_t* table = block.layout->codebook;
    const U32 low = packed_nibbles(words, 0, quad);
    const U32 fifth = words.u32(16);
    const U32 sixth = kBits == 6 ? words.u32(20) : U32{};
#ifdef MOE_BYTE_PERMUTES
    return look_up_64(table, low | (move_bits(fifth, quad, 4) & 0x10101010) | (move_bits(sixth, quad, 5) & 0x20202020));
#else
    const U32 lower = look_up_32(table, low, fifth, quad);
    if constexpr (kBits == 5) return lower;
    return choose_bytes(move_bits(sixth, quad, 7), look_up_32(table + 32, low, fifth, quad), lower);
#endif
  }
};

// Block: a header of scales, whose bytes stay at their offsets, and then the indices.
template <class Indices, class... Runs>
struct IndexedBlock : GgufBlock<(Runs::kBytes + ... + Indices::kBytes)> {
  static constexpr int kHeaderBytes = (Runs::kBytes + ... + 0);

  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    const uint8_t* from = IndexedBlock::stored(source);
    copy_runs<Runs...>(from, out);
    MOE_UNROLL
    for (int step = 0; step < 8; ++step)
      Indices::pack(from + kHeaderBytes, {out.block + kTileRows * kHeaderBytes, out.row}, step);
  }
  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    return Indices::values(block.skip(kHeaderBytes), step, quad);
  }

  // Returns the Codes of a type in which one bit of each group shifts all of its values by a constant, which makes an
  // offset.
  static constexpr Codes shifted_in_groups_of(int group) {
    return {.max = Indices::kCodes.max, .zero = Indices::kCodes.zero, .group = group, .offset = true};
  }
  // Returns a group's offset, which is zero unless bit `position` of `bits` is set.
  static MOE_INLINE F32 shift(F32 scale, U32 bits, int position) {
    return select((bits & 1u << position) == 0, F32{}, scale * Indices::kShift);
  }
};

}  // namespace moe
