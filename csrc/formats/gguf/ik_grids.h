// The codecs of ik_llama.cpp's 1-bit types: IQ1_S's grid in blocks of 32 columns, under an fp16 scale for each row.
#pragma once

#include "formats/gguf/gguf_grids.h"

namespace moe {

// Block: 4 indices; their top bits, the scale and the shift, as in IQ1_S.
struct Iq1SR1 : UnchangedBlock<U32s<4>, U16s<2>>, BoundByLookUps {
  static constexpr Codes kCodes = Iq1S::kCodes;
  static constexpr int kRowScaleBytes = 2;
  static constexpr float kOutputFactor = 0.125f;
  static MOE_INLINE U32 codes(Block block, int, int quad) {
    const U32 extra = block.u16(4);
    return Grid<11, 8>::codes(block, {block, extra, 0, 3}, shift_of_octet(extra, 15), quad);
  }
  static MOE_INLINE F32 scale(Block block, int, int) { return to_float((block.u16(4) >> 11 & 14) | 1); }
};

// Block: 4 indices; a nibble for each, with its top three bits and its shift; a nibble for each group's scale.
struct Iq1MR1 : UnchangedBlock<U32s<4>, U16s<2>, U8s<1>>, BoundByLookUps {
  static constexpr Codes kCodes = Iq1M::kCodes;
  static constexpr int kRowScaleBytes = 2;
  static constexpr float kOutputFactor = 0.125f;
  static MOE_INLINE U32 codes(Block block, int, int quad) {
    const U32 extra = block.u16(4);
    return Grid<11, 8>::codes(block, {block, extra, 0, 4}, shift_of_octet(extra, 3 + quad / 2 * 4), quad);
  }
  static MOE_INLINE F32 scale(Block block, int, int group) { return to_float(nibbles(block.u8(6), group)); }
};

}  // namespace moe
