// The codecs of ik_llama.cpp's types that are plain integers under an fp16 scale.
#pragma once

#include "formats/gguf/gguf_k.h"

namespace moe {

// Block: scale, and the codes of each 16 columns as SixBitQuads.
struct Q6_0 : GgufBlock<26> {
  static constexpr Codes kCodes{.max = 63, .zero = 32};

  // GGUF stores the scale, the top two bits, and the nibbles. Of the top bits, a nibble has those of one byte of codes.
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    const uint8_t* from = stored(source);
    out.copy<uint16_t>(0, from, 2);
    for (int half = 0; half < 2; ++half) {
      uint32_t quads[4];
      for (int quad = 0; quad < 4; ++quad) {
        const uint32_t top = stored_bits(from + 2 + quad % 2 * 4, quad / 2 * 4 + 2 * half, 2);
        quads[quad] = stored_bits(from + 10 + 4 * quad, 4 * half, 4) | top << 4;
      }
      SixBitQuads::pack(quads, out, 2 + 12 * half);
    }
  }

  static MOE_INLINE U32 codes(Block block, int, int quad) {
    return SixBitQuads::quad(block.skip(2 + quad / 4 * 12), quad % 4);
  }
  static MOE_INLINE F32 scale(Block block, int, int) { return block.f16(0); }
};

// Block: scale, 256 bytes raised by 128.
struct Q8KR1 : GgufBlock<258> {
  static constexpr Codes kCodes{.max = 255, .zero = 128};
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    out.copy<uint16_t>(0, stored(source), 2);
    pack_signed_bytes(stored(source) + 2, 256, out, 2);
  }
  static MOE_INLINE U32 codes(Block block, int step, int quad) { return block.skip(32 * step).u32(2 + 4 * quad); }
  static MOE_INLINE F32 scale(Block block, int, int) { return block.f16(0); }
};

}  // namespace moe
