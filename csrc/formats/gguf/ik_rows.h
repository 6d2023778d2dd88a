// The codecs of ik_llama.cpp's types with a float scale for each row, and a small integer scale for each 32 columns.
#pragma once

#include "formats/gguf/value_indices.h"

namespace moe {

// Block: fifth bits and shift bits, in the order that `kShiftsFirst` gives; the scales' nibbles; indices.
template <int kBits, bool kShiftsFirst>
struct FiveBitScales : IndexedBlock<ValueIndices<kBits>, U16s<2>, U32s<4>> {
  static constexpr Codes kCodes = FiveBitScales::shifted_in_groups_of(32);
  static constexpr int kRowScaleBytes = 2;
  static MOE_INLINE F32 scale_from(Block block, int step, int nibble) {
    const U32 fifth = move_bits(block.u16(0) >> step, kShiftsFirst ? 8 : 0, 4) & 16;
    return to_float((I32)((block.u32(2) >> 4 * nibble & 15) | fifth) - 16);
  }
};

// Returns which nibble of a word has a step's scale. Its four bytes hold those of steps 0-3 in their low nibbles, and
// those of 4-7 in their high ones.
MOE_INLINE int nibble_of_step(int step) { return (step & 3) * 2 + (step >> 2); }

struct Iq2Ks : FiveBitScales<2, true> {
  static MOE_INLINE F32 scale(Block block, int step, int) { return scale_from(block, step, step); }
  static MOE_INLINE F32 offset(Block block, int step, int) { return shift(scale(block, step, 0), block.u16(0), step); }
};

struct Iq3Ks : FiveBitScales<3, false> {
  static MOE_INLINE F32 scale(Block block, int step, int) { return scale_from(block, step, nibble_of_step(step)); }
  static MOE_INLINE F32 offset(Block block, int step, int) {
    return shift(scale(block, step, 0), block.u16(0), 8 + step);
  }
};

// Returns the scale in a byte's top seven bits. The lowest bit is the shift.
MOE_INLINE F32 seven_bit_scale(U32 byte) { return to_float((I32)(byte & 254) - 127); }

// Block: a byte for each step, indices.
template <int kBits>
struct ByteScales : IndexedBlock<ValueIndices<kBits>, U8s<8>> {
  static constexpr Codes kCodes = ByteScales::shifted_in_groups_of(32);
  static constexpr int kRowScaleBytes = 4;
  static MOE_INLINE F32 scale(Block block, int step, int) { return seven_bit_scale(block.u8(step)); }
  static MOE_INLINE F32 offset(Block block, int step, int) {
    return ByteScales::shift(scale(block, step, 0), block.u8(step), 0);
  }
};
using Iq4Ks = ByteScales<4>;
using Iq5Ks = ByteScales<5>;

// Four indices have an even number of ones, so 15 bits say which they are, as a Gray code. The lowest of each 16 is a
// bit of the step's byte. Packing gives word w bits w and 4 + w of that, where GGUF has 2w and 2w + 1.
struct Iq4Kss : GgufBlock<128> {
  static constexpr Codes kCodes = Iq4Ks::kCodes;
  static constexpr int kRowScaleBytes = 4;
  static constexpr uint32_t kSpare = 0x00010001;

  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    for (int at = 0; at < 128; at += 4) {
      const uint8_t* halves = stored(source) + at / 16 * 16 + at % 16 / 2;
      const uint32_t spare = (halves[0] & 1) | (halves[8] & 1) << 16;
      out.put(at, (load<uint32_t>(stored(source) + at) & ~kSpare) | spare);
    }
  }
  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    const U32 gray = block.skip(16 * step).u32(quad % 4 * 4) & ~kSpare;
    return block.look_up(nibbles(gray ^ gray >> 1, quad / 4));
  }
  static MOE_INLINE F32 scale(Block block, int step, int) { return seven_bit_scale(byte(block, step)); }
  static MOE_INLINE F32 offset(Block block, int step, int) {
    return Iq4Ks::shift(scale(block, step, 0), block.u32(16 * step), 0);
  }

 private:
  // Returns the step's byte of scale and shift. The bits above it are arbitrary.
  static MOE_INLINE U32 byte(Block block, int step) {
    const auto spare = [&](int word) { return (block.skip(16 * step).u32(4 * word) & kSpare) << word; };
    const U32 halves = spare(0) | spare(1) | spare(2) | spare(3);
    return halves | halves >> 12;
  }
};

// Indices of five bits, each for a pair of columns. The codebook has the pairs' first values, and then their second.
// A step is two words of nibbles. At the end, each word has the fifth bits of two steps, an octet to a bit.
struct PairIndices {
  static constexpr int kBytes = 80;
  static constexpr Codes kCodes{.max = 110, .zero = 63};

  static MOE_INLINE void pack(const uint8_t* from, BlockWriter out, int step) {
    uint32_t words[2] = {};
    uint32_t fifth = 0;
    for (int octet = 0; octet < 4; ++octet) {
      words[octet / 2] |= stored_bits(from + step / 2 * 16 + 4 * octet, step % 2 * 4, 4) << octet % 2 * 4;
      const uint32_t both = stored_bits(from + 64 + 4 * octet, step / 2 * 2, 2);
      fifth |= ((both | both << 3) & 0x11111111) << octet;
    }
    for (int word = 0; word < 2; ++word) out.put(8 * step + 4 * word, swap_middle_bytes(words[word]));
    if (step % 2) out.put(64 + step / 2 * 4, swap_middle_bytes(fifth));
  }
  // An octet's first quad has the pairs of bytes 0 and 2, and its second those of 1 and 3.
  static MOE_INLINE U32 values(Block block, int step, int quad) {
    const uint8_t* table = block.layout->codebook;
    const int octet = quad / 2;
    const U32 low = packed_nibbles(block.skip(8 * step), 0, octet);
    const U32 fifth = block.skip(64 + (step >> 1) * 4).u32(0) << (4 - 4 * (step & 1));
#ifdef MOE_BYTE_PERMUTES
    const U32 indices = low | (fifth >> octet & 0x10101010);
    const U32 first = look_up_64(table, indices);
    const U32 second = look_up_64(table, indices | 0x20202020);
#else
    const U32 first = look_up_32(table, low, fifth, 4 + octet);
    const U32 second = look_up_32(table + 32, low, fifth, 4 + octet);
#endif
    return choose_bytes(U32{} + 0xff00ff00, quad % 2 ? second : second << 8, quad % 2 ? first >> 8 : first);
  }
};

// Block: the top two of the scales' six bits, their nibbles, indices.
struct Iq2Kl : IndexedBlock<PairIndices, U16s<2>, U32s<4>> {
  static constexpr Codes kCodes = PairIndices::kCodes;
  static constexpr int kRowScaleBytes = 2;
  static MOE_INLINE F32 scale(Block block, int step, int) {
    const U32 six_bits = (block.u32(2) >> 4 * nibble_of_step(step) & 15) | (block.u16(0) >> 2 * step & 3) << 4;
    return to_float((I32)six_bits - 32);
  }
};

}  // namespace moe
