// The codecs of 4-bit floats (E2M1). The codebook holds their values doubled, which makes them integers, so every scale
// here is halved.
#pragma once

#include "formats/fp8.h"
#include "formats/gguf/gguf_block.h"

namespace moe {

// Returns 2^(exponent - 128), which is subnormal for the exponents 0 and 1.
MOE_INLINE F32 half_of_e8m0(U32 exponent) {
  const I32 normal = (I32)((exponent - 1) << 23);
  const I32 subnormal = (I32)((exponent + 1) << 21);
  return as_float((U32)larger(normal, subnormal));
}

MOE_INLINE F32 half_of_e4m3(U32 byte) { return tiny_e4m3(byte << 24) * 0x1p119f; }

// Block: a scale, then nibbles. The scale 255 is NaN.
struct Mxfp4 {
  static constexpr Codes kCodes{.max = 24, .zero = 12};
  static constexpr int kQuadsApart = 1;
  static int block_bytes(int, Dtype) { return 17; }
  static MOE_INLINE Block e2m1(Block block, int) { return block.skip(1); }
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    out.put(0, source.scales[source.index]);
    pack_nibbles(source, out, 1);
  }
  static MOE_INLINE U32 codes(Block block, int, int quad) {
    return block.look_up(packed_nibbles(block.skip(1), 0, quad));
  }
  // Halving by a subtraction turns the infinity of 255 into NaN.
  static MOE_INLINE F32 scale(Block block, int, int) {
    const F32 whole = Mxfp8::block_scale(block);
    return multiply_add(whole, splat(-0.5f), whole);
  }
};

// Block: a scale, then nibbles. The scale 255 is 2^128.
struct GgufMxfp4 : UnchangedBlock<U8s<1>, U32s<16>> {
  static constexpr Codes kCodes = Mxfp4::kCodes;
  static constexpr int kQuadsApart = 4;
  static MOE_INLINE Block e2m1(Block block, int) { return block.skip(1); }
  static MOE_INLINE U32 codes(Block block, int, int quad) { return block.look_up(nibble_planes(block.skip(1), quad)); }
  static MOE_INLINE F32 scale(Block block, int, int) { return half_of_e8m0(block.u8(0)); }
};

// Block: the scales of two groups, then their nibbles. Scales are signed, and 0x7f and 0xff are NaN.
struct Nvfp4 {
  static constexpr Codes kCodes{.max = 24, .zero = 12, .group = 16};
  static constexpr int kQuadsApart = 1;
  static int block_bytes(int, Dtype) { return 18; }
  static MOE_INLINE Block e2m1(Block block, int) { return block.skip(2); }
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    out.copy<uint8_t>(0, source.scales + 2 * source.index, source.columns / 16);
    pack_nibbles(source, out, 2);
  }
  static MOE_INLINE U32 codes(Block block, int, int quad) {
    return block.look_up(packed_nibbles(block.skip(2), 0, quad));
  }
  static MOE_INLINE F32 scale(Block block, int, int group) {
    return as_float((U32)half_of_e4m3(block.u8(group)) | (U32)((block.u8(group) & 0x7f) == 0x7f));
  }
};

// Block: four scales, then 8 bytes of nibbles for each. Scales are unsigned: 0x7f means zero, and the top bit is
// ignored.
struct GgufNvfp4 : GgufBlock<36> {
  static constexpr Codes kCodes = Nvfp4::kCodes;
  static constexpr int kBlockSteps = 2;
  static constexpr int kQuadsApart = 2;
  static MOE_INLINE Block e2m1(Block block, int step) { return block.skip(4 + 16 * step); }
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    for (int group = 0; group < 4; ++group) {
      const uint8_t scale = stored(source)[group];
      out.put(group, uint8_t(scale == 0x7f ? 0 : scale & 0x7f));
    }
    out.copy<uint32_t>(4, stored(source) + 4, 32);
  }
  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    return block.look_up(nibbles(block.skip(4 + 16 * step).u32(quad / 4 * 8 + quad % 2 * 4), quad / 2 % 2));
  }
  // Subnormal scales are common with no global scale above them, and Intel's CPUs are slow to multiply those.
  static MOE_INLINE F32 scale(Block block, int step, int group) {
    const F32 if_normal = as_float((block.u8(2 * step + group) << 20) + (119 << 23));
    const F32 if_subnormal = multiply_add(if_normal, splat(2), splat(-0x1p-7f));
    return select(if_subnormal < if_normal, if_subnormal, if_normal);
  }
};

}  // namespace moe
