// The grid types of gguf_grids.h with every point looked up while packing, which takes more bytes and fewer operations.
// Codes and scales come out as they do there, so results have the same bits.
//
// The codebook has 16 values, then the word of each point; see grid_points.h.
#pragma once

#include "formats/gguf/gguf_grids.h"

namespace moe {

// A stored step. An octet has a nibble for each column, in the order of split_nibbles: a level, and in the top bit a
// sign or the shift.
struct GridStep {
  uint32_t octets[4];
  uint32_t scales;  // a nibble for each group
};

// Reads the steps of a stored block.
class StoredGrid {
 public:
  MOE_INLINE StoredGrid(const uint8_t* block, const uint8_t* codebook) : at_(block), points_(codebook + 16) {}

  MOE_INLINE GridStep step(Iq2Xxs, int index) const {
    const uint32_t word = u32(6 + 8 * index);
    return from_octets(word >> 28, [&](int o) { return point(at_[2 + 8 * index + o]) | seven_signs(word >> 7 * o); });
  }
  MOE_INLINE GridStep step(Iq2Xs, int index) const {
    return from_octets(at_[66 + index], [&](int o) {
      const uint32_t entry = u16(2 + 8 * index + 2 * o);
      return point(entry & 511) | seven_signs(entry >> 9);
    });
  }
  MOE_INLINE GridStep step(Iq2S, int index) const {
    return from_octets(at_[74 + index], [&](int o) {
      return point(at_[2 + 4 * index + o] | (at_[66 + index] >> 2 * o & 3) << 8) | signs(at_[34 + 4 * index + o]);
    });
  }
  MOE_INLINE GridStep step(Iq3Xxs, int index) const {
    const uint32_t word = u32(66 + 4 * index);
    const auto quad = [&](int q) { return point(at_[2 + 8 * index + q]); };
    return from_octets(word >> 28,
                       [&](int o) { return quad(2 * o) | quad(2 * o + 1) << 4 | seven_signs(word >> 7 * o); });
  }
  MOE_INLINE GridStep step(Iq3S, int index) const {
    const auto quad = [&](int q) { return point(at_[2 + 8 * index + q] | (at_[66 + index] >> q & 1) << 8); };
    return from_octets(u32(106) >> 4 * index & 15,
                       [&](int o) { return quad(2 * o) | quad(2 * o + 1) << 4 | signs(at_[74 + 4 * index + o]); });
  }
  MOE_INLINE GridStep step(Iq1S, int index) const {
    const uint32_t extra = u16(34 + 2 * index);
    return from_octets(extra >> 12 & 7, [&](int o) {
      return point(at_[2 + 4 * index + o] | (extra >> 3 * o & 7) << 8) | (extra >> 15) * 0x88888888;
    });
  }
  MOE_INLINE GridStep step(Iq1M, int index) const {
    const uint32_t extra = u16(32 + 2 * index);
    const uint32_t scales = u16(48 + index / 2 * 2) >> index % 2 * 6;
    return from_octets((scales & 7) | (scales >> 3 & 7) << 4, [&](int o) {
      return point(at_[4 * index + o] | (extra >> 4 * o & 7) << 8) | (extra >> (4 * o + 3) & 1) * 0x88888888;
    });
  }

  template <class Source>
  MOE_INLINE uint16_t scale(Source) const {
    return u16(0);
  }
  MOE_INLINE uint16_t scale(Iq1M) const {
    return u16(48) >> 12 | u16(50) >> 12 << 4 | u16(52) >> 12 << 8 | u16(54) >> 12 << 12;
  }

 private:
  template <class Octet>
  static MOE_INLINE GridStep from_octets(uint32_t scales, Octet octet) {
    return {{octet(0), octet(1), octet(2), octet(3)}, scales};
  }
  static MOE_INLINE uint32_t signs(uint32_t eight) { return pack_signs(eight, 8) << 3; }
  static MOE_INLINE uint32_t seven_signs(uint32_t bits) {
    return signs((bits & 127) | (0x6996 >> ((bits & 15) ^ (bits >> 4 & 7)) & 1) << 7);
  }
  MOE_INLINE uint32_t point(int index) const { return load<uint32_t>(points_ + 4 * index); }
  MOE_INLINE uint32_t u16(int offset) const { return load<uint16_t>(at_ + offset); }
  MOE_INLINE uint32_t u32(int offset) const { return load<uint32_t>(at_ + offset); }

  const uint8_t *at_, *points_;
};

// Block: scale; a nibble for each group's scale; the shifts, if the type has them; `kBits` words of codes for each
// step. The unit of the groups' scales is 1 / kDivisor.
template <class Source, int kBits, int kDivisor, int kShiftBytes = 0>
struct RecodedGrid {
  static constexpr Codes kCodes = Source::kCodes;
  static constexpr int kBlockSteps = 8;
  static constexpr int kGroups = kIntegerStep / kCodes.group;
  static constexpr int kShifts = 2 + 4 * kGroups;
  static constexpr int kWords = kShifts + kShiftBytes;

  static int block_bytes(int, Dtype) { return kWords + 32 * kBits; }

  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    const StoredGrid stored(Source::stored(source), source.codebook);
    uint64_t scales = 0;
    uint32_t shifts = 0;
    for (int index = 0; index < 8; ++index) {
      const GridStep step = stored.step(Source{}, index);
      scales |= uint64_t{step.scales} << 4 * kGroups * index;
      for (int o = 0; o < kShiftBytes; ++o) shifts |= (step.octets[o] >> 3 & 1) << (kShiftBytes * index + o);
      for (int word = 0; word < kBits; ++word) out.put(kWords + 4 * (kBits * index + word), word_of(step, word));
    }
    out.put(0, stored.scale(Source{}));
    for (int word = 0; word < kGroups; ++word) out.put(2 + 4 * word, uint32_t(scales >> 32 * word));
    if constexpr (kShiftBytes == 1) out.put(kShifts, uint8_t(shifts));
    if constexpr (kShiftBytes == 4) out.put(kShifts, shifts);
  }

  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    const Block words = block.skip(kWords + 4 * kBits * step);
    if constexpr (kBits == 2) {
      const U32 shift = kShiftBytes == 1 ? shift_of_octet(block.u8(kShifts), step)
                                         : shift_of_octet(block.u32(kShifts), 4 * step + quad / 2);
      return block.look_up(bits_of_bytes(words.u32(quad / 4 * 4), quad / 2 % 2 * 2 + quad % 2 * 4, 2) |
                           (shift & 0x08080808));
    }
    if (kBits == 4 || quad < 6) return block.look_up(nibbles(words.u32(quad / 2 * 4), quad % 2));
    const U32 last =
        (words.u32(0) >> 3 & 0x11111111) | (words.u32(4) >> 2 & 0x22222222) | (words.u32(8) >> 1 & 0x44444444);
    return block.look_up(nibbles(last, quad % 2));
  }

  static MOE_INLINE F32 scale(Block block, int step, int group) {
    const int index = kGroups * step + group;
    return odd_scale(block.f16(0), block.skip(2 + index / 8 * 4).u32(0) >> index % 8 * 4 & 15, 1.0f / kDivisor);
  }

 private:
  // Returns one of a step's words of codes. With three bits, the sign comes down to the third, and the last octet lies
  // in the fourth bits of the others, which the codebook ignores. With two, a word has two octets, the second in the
  // upper halves of its nibbles.
  static MOE_INLINE uint32_t word_of(const GridStep& step, int word) {
    const auto three_bits = [&](int o) { return (step.octets[o] & 0x33333333) | (step.octets[o] >> 1 & 0x44444444); };
    if constexpr (kBits == 2)
      return (step.octets[2 * word] & 0x33333333) | (step.octets[2 * word + 1] & 0x33333333) << 2;
    return kBits == 4 ? step.octets[word] : three_bits(word) | (three_bits(3) >> word & 0x11111111) << 3;
  }
};

using RecodedIq1S = RecodedGrid<Iq1S, 2, 8, 1>;
using RecodedIq1M = RecodedGrid<Iq1M, 2, 8, 4>;
using RecodedIq2Xxs = RecodedGrid<Iq2Xxs, 3, 8>;
using RecodedIq2Xs = RecodedGrid<Iq2Xs, 3, 8>;
using RecodedIq2S = RecodedGrid<Iq2S, 3, 8>;
using RecodedIq3Xxs = RecodedGrid<Iq3Xxs, 4, 4>;
using RecodedIq3S = RecodedGrid<Iq3S, 4, 1>;

}  // namespace moe
