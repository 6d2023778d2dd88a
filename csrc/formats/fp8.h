// E4M3 bytes under a float scale.
#pragma once

#include "formats/codec.h"

namespace moe {

// The E4M3 number in the top byte of each lane, times 2^-120. Its fields simply move to where fp32 has them, which is
// exact for subnormals too. The NaN codes come out as 480.
MOE_INLINE F32 tiny_e4m3(U32 top_byte) { return as_float((U32)((I32)top_byte >> 4) & 0x87f00000); }

struct Fp8Codes {
  // The missing 2^120 is made up in two parts, so that large scales cannot overflow.
  static constexpr float kScaleFactor = 0x1p100f, kOutputFactor = 0x1p20f;

  // Returns whether any code is NaN. The kernels never look for one, so it goes into the block's scale.
  static MOE_INLINE bool pack_codes(const SourceBlock& source, BlockWriter out, int offset) {
    const uint8_t* data = source.data + source.first_column;
    out.copy<uint32_t>(offset, data, source.columns);
    uint8_t carries = 0;
    for (int column = 0; column < source.columns; ++column) carries |= (data[column] & 0x7f) + 1;
    return carries & 0x80;
  }

  static MOE_INLINE F32 code(Block codes, int step, int column) {
    return tiny_e4m3(codes.skip(kFloatStep * step).u32(column / 4 * 4) << (24 - column % 4 * 8));
  }
};

// A scale for each row, then its codes, padded with zeros to whole steps.
struct Fp8 : Fp8Codes {
  static int block_bytes(int columns, Dtype scale_type) { return size_of(scale_type) + round_up(columns, kFloatStep); }
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    const int width = out.put_scale(source);
    if (pack_codes(source, out, width)) width == 4 ? out.put(0, ~uint32_t{0}) : out.put(0, uint16_t{0xffff});
  }
  static MOE_INLINE F32 weight(Block block, int step, int column) {
    return code(block.after_scale(), step, column) * (block.stored_scale() * kScaleFactor);
  }
};

// For blocks that span whole tiles: one fp32 scale, in the room of a one-byte field, then the codes.
struct Fp8TileScale : Fp8Codes {
  static int block_bytes(int columns, Dtype) { return 1 + round_up(columns, kFloatStep); }
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    if (out.row == 0) store(out.block, scale_as_float(source) * kScaleFactor);
    if (pack_codes(source, out, 1)) store(out.block, __builtin_nanf(""));
  }
  static MOE_INLINE F32 weight(Block block, int step, int column) {
    return code(block.skip(1), step, column) * load<float>(block.start);
  }

 private:
  static float scale_as_float(const SourceBlock& source) {
    uint8_t field[kTileRows * sizeof(float)] = {};
    BlockWriter{field, 0}.put_scale(source);
    const Layout layout{0, 0, 0, source.scale_type, nullptr};
    return Block{field, 0, &layout}.stored_scale()[0];
  }
};

}  // namespace moe
