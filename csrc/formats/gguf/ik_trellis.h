// The codecs of ik_llama.cpp's trellis types: 256 columns under an fp32 scale for each row, and a small one for
// each 32.
//
// An index and a constant make a seed. For each of its 4 or 8 columns the seed is multiplied once more, and the
// column's code is the sum of the low six bits of the product's four bytes.
#pragma once

#include "formats/gguf/gguf_block.h"

namespace moe {

// What the codecs share.
struct Trellis : BoundByLookUps {
  static constexpr Codes kCodes{.max = 252, .zero = 126};
  static constexpr int kRowScaleBytes = 4;

 protected:
  static constexpr uint32_t kFirstSeed = 4096;

  // Returns a seed's first quad of codes (`which` is 0) or its second (1).
  static MOE_INLINE U32 generate(U32 seed, int which) {
    constexpr uint32_t k1 = 0xcbac1fed;
    constexpr uint32_t k2 = k1 * k1;
    constexpr uint32_t k3 = k2 * k1;
    constexpr uint32_t k4 = k3 * k1;
    const auto state = [&](uint32_t power) { return seed * (which ? power * k4 : power) & 0x3f3f3f3f; };
    return sums_of_bytes(state(k1), state(k2), state(k3), state(k4));
  }

  // Returns the scale that a nibble picks from IQ4_NL's values.
  static MOE_INLINE F32 listed_scale(Block block, U32 nibble) { return to_float((I32)block.look_up(nibble) - 127); }

  // Returns a step's nibble of a word that has those of steps 0-3 in its low nibbles, and of 4-7 in its high ones.
  static MOE_INLINE U32 nibble_of(U32 word, int step) { return word >> ((step & 3) * 8 + (step & 4)) & 15; }

 private:
  // Returns a word with a byte for each of these, which is the sum of its bytes. A template, so that it can ask whether
  // the tier has instructions that add neighbours.
  template <class Words>
  static MOE_INLINE Words sums_of_bytes(Words first, Words second, Words third, Words fourth) {
    if constexpr (requires { multiply_pairs(first, first); }) {
      using Halves = decltype(multiply_pairs(first, first));
      const auto two_sums = [](Words low, Words high) {
        const Words halves = (Words)widen_pairs((Halves)low) | (Words)widen_pairs((Halves)high) << 16;
        return (Words)multiply_pairs(halves, Words{} + 0x01010101);
      };
      return two_sums(first, third) | two_sums(second, fourth) << 8;
    } else {
      const auto sum = [](Words bytes) { return bytes * 0x01010101 >> 24; };
      return sum(first) | sum(second) << 8 | sum(third) << 16 | sum(fourth) << 24;
    }
  }
};

// Block: the scales' nibbles; a word of the indices' 13th bits, a byte for each octet of a step; the indices' low
// bytes; their next four bits. GGUF has a byte for each step in place of the two words.
struct Iq1Kt : GgufBlock<56>, Trellis {
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    const uint8_t* from = stored(source);
    uint32_t top_bits = 0;
    for (int step = 0; step < 8; ++step) top_bits |= ((from[step] >> 4) * 0x00204081 & 0x01010101) << step;
    out.put(0, stored_bits(from, 0, 4) | stored_bits(from + 4, 0, 4) << 4);
    out.put(4, top_bits);
    out.copy<uint32_t>(8, from + 8, 48);
  }
  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    const int octet = quad / 2;
    const U32 low = block.skip(4 * step).u32(8);
    const U32 index_high =
        nibbles(block.skip(4 * (step & 3)).u32(40), step >> 2) | bits_of_bytes(block.u32(4), step, 1, 4);
    const U32 high = index_high + (kFirstSeed >> 8) * 0x01010101;
    const U32 two =
        octet % 2 ? (low >> 8 & 0x00ff00ff) | (high & 0xff00ff00) : (low & 0x00ff00ff) | (high << 8 & 0xff00ff00);
    return generate(octet / 2 ? two >> 16 : two & 0xffff, quad % 2);
  }
  static MOE_INLINE F32 scale(Block block, int step, int) { return listed_scale(block, nibble_of(block.u32(0), step)); }
};

// Block: the scales' nibbles, an index of 16 bits for each octet, and then any further runs.
template <class... Runs>
struct WholeIndices : UnchangedBlock<U32s<4>, U16s<64>, Runs...>, Trellis {
  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    return generate(block.skip(8 * step).u16(4 + quad / 2 * 2) + kFirstSeed, quad % 2);
  }
};

struct Iq2Kt : WholeIndices<> {
  static constexpr float kOutputFactor = 1.05f;
  static MOE_INLINE F32 scale(Block block, int step, int) { return listed_scale(block, nibble_of(block.u32(0), step)); }
};

// The indices give only magnitudes. A byte for each column of a step follows them, with step s's sign in bit s.
struct Iq3Kt : WholeIndices<U32s<32>> {
  static constexpr float kOutputFactor = 1.01f;
  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    const U32 generated = WholeIndices::codes(block, step, quad);
    const U32 is_not_negative = generated + 0x02020202;  // in the top bit of each byte, as is the sign
    const U32 sign = block.u32(68 + 4 * quad) << (7 - step);
    return choose_bytes(is_not_negative ^ sign, generated, 0xfcfcfcfc - generated);
  }
  static MOE_INLINE F32 scale(Block block, int step, int) { return to_float(nibble_of(block.u32(0), step)); }
};

// A step is four words, each with two indices of 15 bits. Their spare bits make a byte: bit w tops the low half of word
// w, and bit 4 + w its high half. That byte is the scale, over a bit that stands above each of the step's indices.
struct Iq4Kt : GgufBlock<128>, Trellis {
  static constexpr uint32_t kSpare = 0x80008000;

  // GGUF stores a word for each step, of that byte and three bits of each index; then their low bytes; then the rest.
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    const uint8_t* from = stored(source);
    for (int step = 0; step < 8; ++step) {
      const uint32_t header = load<uint32_t>(from + 4 * step);
      const auto index = [&](int quad) {
        const uint32_t middle = from[96 + step % 4 * 8 + quad] >> step / 4 * 4 & 15;
        return from[32 + 8 * step + quad] | middle << 8 | (header >> (8 + 3 * quad) & 7) << 12;
      };
      for (int word = 0; word < 4; ++word) {
        const uint32_t spare = (header >> word & 1) << 15 | (header >> (4 + word) & 1) << 31;
        out.put(16 * step + 4 * word, index(2 * word) | index(2 * word + 1) << 16 | spare);
      }
    }
  }
  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    const Block words = block.skip(16 * step);
    const U32 first_seed = (words.u32(0) & 0x8000) + kFirstSeed;
    return generate((words.u32(quad / 2 * 4) >> quad % 2 * 16 & 0x7fff) + first_seed, 0);
  }
  static MOE_INLINE F32 scale(Block block, int step, int) {
    const auto spare = [&](int word) { return (block.skip(16 * step).u32(4 * word) & kSpare) >> (15 - word); };
    const U32 halves = spare(0) | spare(1) | spare(2) | spare(3);
    return to_float((I32)((halves | halves >> 12) >> 1 & 127) - 64);
  }
};

}  // namespace moe
