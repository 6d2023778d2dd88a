// The codecs of GGUF's K-quants: 256 columns under an fp16 scale, with a small integer scale for each group.
#pragma once

#include "formats/gguf/gguf_block.h"

namespace moe {

// Returns a quad of 2-bit codes. In 64 bytes, four steps share each run of 32, two bits to a step.
MOE_INLINE U32 two_bits(Block bits, int step, int quad) {
  return bits_of_bytes(bits.skip(32 * (step >> 2)).u32(4 * quad), 2 * (step & 3), 2);
}

// Block: 16 pairs of 4-bit scale and minimum, 2-bit codes, the scale of the scales and that of the minimums.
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

// Block: third bits, 2-bit codes, 16 scales of 6 bits (nibbles, then the top two bits), their scale.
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

// Block: the scale of the scales, that of the minimums, 8 pairs of 6 bits each, `kHighBytes` of fifth bits, nibbles.
template <int kHighBytes>
struct ScalesAndMinimums : UnchangedBlock<U16s<4>, U8s<12>, U32s<kHighBytes + 128>> {
  // Returns a step's scale (`which` is 0) or its minimum (1). Steps 0-3 have a byte each. Steps 4-7 have a nibble, and
  // the two spare bits of those bytes.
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

// The codes are centred on 16, so that sums fit 16 bits. The offset makes up for it.
struct Q5_K : ScalesAndMinimums<32> {
  static constexpr Codes kCodes{.max = 31, .zero = 16, .offset = true};
  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    return low_bits(block, step, quad) | bits_of_bytes(block.u32(16 + 4 * quad), step, 1, 4);
  }
  static MOE_INLINE F32 offset(Block block, int step, int) {
    return multiply_add(six_bits(block, step, 0), splat(16), -six_bits(block, step, 1));
  }
};

// Four quads of 6-bit numbers in three words. Three have the low bits of a word's bytes each. The spare bits are chosen
// so that `last` gives the fourth, which takes only one mask.
class SixBitQuads {
 public:
  static MOE_INLINE void pack(const uint32_t (&quads)[4], BlockWriter out, int offset) {
    const uint32_t missing = quads[3] ^ last(quads[0], quads[1], quads[2]);
    for (int index = 0; index < 3; ++index)
      out.put(offset + 4 * index, quads[index] | (missing << (2 + 2 * index) & ~kMask));
  }

  static MOE_INLINE U32 quad(Block words, int index) {
    return (index < 3 ? words.u32(4 * index) : last(words.u32(0), words.u32(4), words.u32(8))) & kMask;
  }

 private:
  static constexpr uint32_t kMask = 0x3f3f3f3f;

  template <class Word>
  static MOE_INLINE Word last(Word first, Word second, Word third) {
    return ((third >> 2 ^ second) >> 2 ^ first) >> 2;
  }
};

// Block: the scale of the scales, 16 signed scales, and the codes of each group as SixBitQuads.
struct Q6_K : GgufBlock<210> {
  static constexpr Codes kCodes{.max = 63, .zero = 32, .group = 16};

  // GGUF stores the nibbles, the top two bits, the scales, and then their scale.
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    const uint8_t* from = stored(source);
    out.copy<uint16_t>(0, from + 208, 2);
    out.copy<uint8_t>(2, from + 192, 16);
    for (int group = 0; group < 16; ++group) {
      uint32_t quads[4];
      for (int index = 0, step = group / 2; index < 4; ++index) {
        const int quad = group % 2 * 4 + index;
        quads[index] = stored_bits(from + step / 4 * 64 + step % 2 * 32 + 4 * quad, step / 2 % 2 * 4, 4) |
                       stored_two_bits(from + 128, step, quad) << 4;
      }
      SixBitQuads::pack(quads, out, 18 + 12 * group);
    }
  }

  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    return SixBitQuads::quad(block.skip(18 + 24 * step + quad / 4 * 12), quad % 4);
  }
  static MOE_INLINE F32 scale(Block block, int step, int group) {
    return block.f16(0) * to_float(block.i8(2 + 2 * step + group));
  }
};

}  // namespace moe
