// The codecs of ik_llama.cpp's types with an fp16 scale for each block of 256 columns, and a small integer scale for
// each 16.
#pragma once

#include "formats/gguf/value_indices.h"

namespace moe {

// Block: the scale of the scales, 16 shift bits, the `Runs` from which `Derived` takes a group's scale, indices.
template <class Derived, int kBits, class... Runs>
struct IkBlock : IndexedBlock<ValueIndices<kBits>, U16s<4>, Runs...> {
  static constexpr Codes kCodes = IkBlock::shifted_in_groups_of(16);
  static MOE_INLINE F32 scale(Block block, int step, int group) {
    return block.f16(0) * to_float(Derived::group_scale(block.skip(4), step, group));
  }
  static MOE_INLINE F32 offset(Block block, int step, int group) {
    return IkBlock::shift(scale(block, step, group), block.u16(2), 2 * step + group);
  }
};

// The groups' scales are nibbles.
struct Iq2K : IkBlock<Iq2K, 2, U8s<8>> {
  static MOE_INLINE I32 group_scale(Block scales, int step, int group) {
    return (I32)nibbles(scales.u8(step), group) - 8;
  }
};

// The groups' scales are signs, then nibbles that count the odd numbers. Inverting such a count negates its number.
struct Iq3K : IkBlock<Iq3K, 3, U16s<2>, U8s<8>> {
  static MOE_INLINE I32 group_scale(Block scales, int step, int group) {
    const U32 sign = (U32)((I32)(scales.u16(0) >> 2 * step << (31 - group)) >> 31);
    return (I32)(2 * (nibbles(scales.u8(2 + step), group) ^ sign) + 1);
  }
};

// The groups' scales have six bits, of which GGUF stores the top two and then the nibbles. Packing joins a step's two
// scales, as signed numbers, and keeps the top four of those 12 bits in a word, and the others in a byte.
template <int kBits>
struct SixBitScales : IkBlock<SixBitScales<kBits>, kBits, U32s<4>, U8s<8>> {
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    SixBitScales::IkBlock::pack(source, out);
    const uint8_t* from = SixBitScales::stored(source);
    uint32_t tops = 0;
    for (int step = 0; step < 8; ++step) {
      const uint32_t high = load<uint32_t>(from + 4) >> 4 * step;
      const uint32_t low = from[8 + step];
      const uint32_t both = ((low & 15) | (high & 3) << 4 | (low >> 4) << 6 | (high & 12) << 8) ^ 0x820;
      out.put(8 + step, uint8_t(both));
      tops |= both >> 8 << 4 * step;
    }
    out.put(4, tops);
  }
  static MOE_INLINE I32 group_scale(Block scales, int step, int group) {
    const U32 low = scales.u8(4 + step);
    return (I32)((group ? scales.u32(0) >> 4 * step << 8 | low : low) << (26 - 6 * group)) >> 26;
  }
};
using Iq4K = SixBitScales<4>;
using Iq5K = SixBitScales<5>;

// The groups' scales are signed bytes, two to a field.
struct Iq6K : IkBlock<Iq6K, 6, U16s<16>> {
  static MOE_INLINE I32 group_scale(Block scales, int step, int group) {
    return (I32)(scales.u16(2 * step) << (24 - 8 * group)) >> 24;
  }
};

}  // namespace moe
