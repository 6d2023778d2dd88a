// The codecs of bf16 and fp16 weights.
#pragma once

#include "formats/codec.h"

namespace moe {

// The packing that both share. A row is one block, padded with zeros to whole steps.
template <class Field>
struct Float16Packing {
  static int block_bytes(int columns, Dtype) { return 2 * round_up(columns, kPairStep); }
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    out.copy<Field>(0, source.data + 2 * source.first_column, 2 * source.columns);
  }
};

// Keeps two columns in a field, as the bf16 dot-product instructions take them.
struct Bf16 : Float16Packing<uint32_t> {
  static MOE_INLINE F32 weight(Block block, int step, int column) {
    const U32 both = block.skip(2 * kFloatStep * step).u32(column / 2 * 4);
    return as_float(column % 2 ? both & 0xffff0000 : both << 16);
  }
  static MOE_INLINE U32 pair(Block block, int step, int index) {
    return block.skip(2 * kPairStep * step).u32(4 * index);
  }
};

struct Fp16 : Float16Packing<uint16_t> {
  static MOE_INLINE F32 weight(Block block, int step, int column) {
    return block.skip(2 * kFloatStep * step).f16(2 * column);
  }
};

}  // namespace moe
