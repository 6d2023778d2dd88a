// The codecs of 4-bit integers with a float scale for each group of columns.
#pragma once

#include "formats/codec.h"

namespace moe {

// Block: a scale, then the nibbles of its group.
struct Int4 {
  static constexpr Codes kCodes{.max = 15, .zero = 8};

  static int block_bytes(int columns, Dtype scale_type) { return size_of(scale_type) + columns / 2; }
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    pack_nibbles(source, out, out.put_scale(source));
  }

  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    return packed_nibbles(block.after_scale(), step, quad);
  }
  static MOE_INLINE F32 scale(Block block, int, int) { return block.stored_scale(); }
};

// Block: a scale, a zero point, then the nibbles of their group.
struct Int4ZeroPoint : Int4 {
  static constexpr Codes kCodes{.max = 15, .zero = 8, .offset = true};

  static int block_bytes(int columns, Dtype scale_type) { return Int4::block_bytes(columns, scale_type) + 1; }
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    const int width = out.put_scale(source);
    out.put(width, source.zero_points[source.index]);
    pack_nibbles(source, out, width + 1);
  }

  static MOE_INLINE U32 codes(Block block, int step, int quad) { return Int4::codes(block.skip(1), step, quad); }
  static MOE_INLINE F32 offset(Block block, int, int) {
    return block.stored_scale() * (8.0f - to_float(block.after_scale().u8(0)));
  }
};

}  // namespace moe
