// The codecs of integers in groups of an odd multiple of 16 columns, so that a step may lie in two groups.
#pragma once

#include "formats/codec.h"

namespace moe {

// A block is two groups: their scales, their zero points if any, then their codes. A row's last block may have one
// group, whose codes are padded to a whole step.
template <int kBits, bool kHasZeroPoint>
struct NarrowGroups {
  static constexpr Codes kCodes{
      .max = (1 << kBits) - 1, .zero = 1 << (kBits - 1), .group = 16, .offset = kHasZeroPoint};

  static int block_bytes(int columns, Dtype scale_type) {
    return 2 * (size_of(scale_type) + kHasZeroPoint) + round_up(columns, kIntegerStep) * kBits / 8;
  }
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    const int width = size_of(source.scale_type);
    const int header = 2 * (width + kHasZeroPoint);
    const int groups = source.columns % kIntegerStep ? 1 : 2;
    for (int which = 0; which < groups; ++which) {
      SourceBlock group = source;
      group.index = 2 * source.index + which;
      BlockWriter{out.block + kTileRows * which * width, out.row}.put_scale(group);
      if constexpr (kHasZeroPoint) out.put(2 * width + which, source.zero_points[group.index]);
    }
    if constexpr (kBits == 4) {
      pack_nibbles(source, out, header);
    } else {
      pack_signed_bytes(source.data + source.first_column, source.columns, out, header);
    }
  }

  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    const Block code_fields = block.skip(2 * (scale_bytes(block) + kHasZeroPoint));
    return kBits == 4 ? packed_nibbles(code_fields, step, quad) : code_fields.skip(32 * step).u32(4 * quad);
  }
  static MOE_INLINE F32 scale(Block block, int step, int half) {
    return block.skip(group_of(block, step, half) * scale_bytes(block)).stored_scale();
  }
  static MOE_INLINE F32 offset(Block block, int step, int half) {
    const U32 zero_point = block.u8(2 * scale_bytes(block) + group_of(block, step, half));
    return scale(block, step, half) * (float(1 << (kBits - 1)) - to_float(zero_point));
  }

 private:
  static MOE_INLINE int scale_bytes(Block block) { return block.layout->scale_type == Dtype::kF32 ? 4 : 2; }
  // Returns which of the block's two groups holds that half of a step.
  static MOE_INLINE int group_of(Block block, int step, int half) {
    return 32 * (2 * step + half) >= block.layout->block_columns;
  }
};

using NarrowInt4 = NarrowGroups<4, false>;
using NarrowInt4ZeroPoint = NarrowGroups<4, true>;
using NarrowInt8 = NarrowGroups<8, false>;
using NarrowInt8ZeroPoint = NarrowGroups<8, true>;

}  // namespace moe
