// The codecs of 8-bit integers with a float scale for each group of columns.
#pragma once

#include "formats/codec.h"

namespace moe {

// Block: a scale, then the bytes of its group, each raised by 128.
struct Int8 {
  static constexpr Codes kCodes{.max = 255, .zero = 128};

  static int block_bytes(int columns, Dtype scale_type) { return size_of(scale_type) + columns; }
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    pack_signed_bytes(source.data + source.first_column, source.columns, out, out.put_scale(source));
  }

  static MOE_INLINE U32 codes(Block block, int step, int quad) {
    return block.after_scale().skip(32 * step).u32(4 * quad);
  }
  static MOE_INLINE F32 scale(Block block, int, int) { return block.stored_scale(); }
};

// Block: a scale, a zero point, then the raised bytes of their group.
struct Int8ZeroPoint : Int8 {
  static constexpr Codes kCodes{.max = 255, .zero = 128, .offset = true};

  static int block_bytes(int columns, Dtype scale_type) { return Int8::block_bytes(columns, scale_type) + 1; }
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    const int width = out.put_scale(source);
    out.put(width, source.zero_points[source.index]);
    pack_signed_bytes(source.data + source.first_column, source.columns, out, width + 1);
  }

  static MOE_INLINE U32 codes(Block block, int step, int quad) { return Int8::codes(block.skip(1), step, quad); }
  static MOE_INLINE F32 offset(Block block, int, int) {
    return block.stored_scale() * (128.0f - to_float(block.after_scale().u8(0)));
  }
};

}  // namespace moe
