// Looks up the points of GGUF's grids, in one of two ways.
//
// The codebook has 16 values, then a word for each point, then the same points as two planes of a byte each. A word
// gives each column a level, in the nibble order of split_nibbles, or in a byte if the point has only four columns.
// A plane has half of the point's levels, in column order. With a sign as the fourth bit, a level indexes the values.
#pragma once

#include "formats/codec.h"

namespace moe {

// Four indices. Each has a byte of the word at `low`, and its further bits from bit `first + i * stride` of `high`.
struct GridIndices {
  Block low;
  U32 high{};
  int first = 0;
  int stride = 0;
};

// A grid of 2^kBits points of kColumns, 4 or 8. `signs` has those of the quad's octet, in the top bit of each nibble.
template <int kBits, int kColumns>
struct Grid {
  static MOE_INLINE U32 codes(Block block, GridIndices indices, U32 signs, int quad) {
    const int which = 4 * quad / kColumns % 4;
    const uint8_t* words = block.layout->codebook + 16;
#ifdef MOE_BYTE_PERMUTES
    const auto plane = [&](int half) __attribute__((always_inline)) {
      return permute<kBits>(words + ((4 + half) << kBits), indices);
    };
    const U32 levels = kColumns == 8 ? spread_bits(plane(quad % 2), 8 * which, 2) & 0x03030303
                                     : ((spread_bits(plane(0), 8 * which, 4) & 0x00000707) |
                                        (spread_bits(plane(1), 8 * which + 56, 4) & 0x07070000));
    return look_up_64(block.layout->codebook, levels | signs >> 4 * (quad % 2));
#else
    const U32 point = word_at(words, indices, which);
    return block.look_up(kColumns == 8 ? nibbles(point | signs, quad % 2) : point | nibbles(signs, quad % 2));
#endif
  }

 private:
  static MOE_INLINE U32 high_bits(GridIndices indices, int which) {
    return indices.high >> (indices.first + which * indices.stride) & ((1 << (kBits - 8)) - 1);
  }

  // Returns the word of the point that index `which` of the four names.
  static MOE_INLINE U32 word_at(const uint8_t* words, GridIndices indices, int which) {
#ifdef MOE_SLOW_GATHERS
    const uint8_t* bytes = indices.low.field(0, 4) + which;
    const int first = which % 2;  // indices 0 and 2 are made in one vector, and so are 1 and 3
    const U32 two = (indices.low.u32(0) >> 8 * first & 0x00ff00ff) | high_bits(indices, first) << 8 |
                    high_bits(indices, first + 2) << 24;
    return pick_words(words, [&](int lane) __attribute__((always_inline)) {
      return kBits == 8 ? bytes[4 * lane] : half_of_lane(two, lane, which / 2);
    });
#else
    const U32 index = (indices.low.u32(0) >> 8 * which & 255) | high_bits(indices, which) << 8;
#ifdef MOE_WORD_PERMUTES
    if constexpr (kBits == 8) return permute_words<kBits>(words, index);
#endif
    return gather_words(words, index);
#endif
  }

#ifdef MOE_BYTE_PERMUTES
  // Looks up all 64 indices of a tile in a plane at once, which is several times as fast as gathers even for the
  // largest grid.
  template <int kUsed>
  static MOE_INLINE U32 permute(const uint8_t* plane, GridIndices indices) {
    if constexpr (kUsed == 7) {
      return look_up_128(plane, indices.low.u32(0));
    } else {
      const U8 lower = (U8)permute<kUsed - 1>(plane, indices);
      const U8 upper = (U8)permute<kUsed - 1>(plane + (1 << (kUsed - 1)), indices);
      if constexpr (kUsed == 8) {
        return (U32)((U8)indices.low.u32(0) > 127 ? upper : lower);
      } else {
        const U8 high = (U8)spread_bits(indices.high, indices.first, indices.stride);
        return (U32)((high & uint8_t{1 << (kUsed - 9)}) != 0 ? upper : lower);
      }
    }
  }
#endif
};

}  // namespace moe
