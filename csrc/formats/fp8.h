// The codecs of 8-bit floats (E4M3), whose scale is a float or a power of two.
#pragma once

#include <array>
#include <bit>

#include "formats/codec.h"

namespace moe {

// Returns the E4M3 number in the top byte of each lane, times 2^-120. Its fields simply move to where fp32 has them,
// which is exact for subnormals too. The NaN codes come out as 480.
MOE_INLINE F32 tiny_e4m3(U32 top_byte) { return as_float((U32)((I32)top_byte >> 4) & 0x87f00000); }

// The low bytes, and then the high bytes, of the positive E4M3 numbers as bf16.
inline constexpr auto kE4m3AsBf16 = [] {
  std::array<uint8_t, 256> table{};
  for (int code = 0; code < 128; ++code) {
    const uint32_t bits = code < 8 ? std::bit_cast<uint32_t>(code * 0x1p-9f) >> 16 : (code << 4) + (120 << 7);
    table[code] = bits & 255;
    table[128 + code] = bits >> 8;
  }
  return table;
}();

// Packs and decodes the codes of all these codecs. A word holds four columns in the order 0, 2, 1, 3, so that each pair
// is one byte of its two halves.
struct Fp8Codes {
  // The missing 2^120 is made up in two parts, so that large scales cannot overflow.
  static constexpr float kScaleFactor = 0x1p100f;
  static constexpr float kOutputFactor = 0x1p20f;

  // Writes a block's codes, and returns whether any is NaN. The kernels never look for one, so the caller puts it into
  // the block's scale.
  static MOE_INLINE bool pack_codes(const SourceBlock& source, BlockWriter out, int offset) {
    const uint8_t* data = source.data + source.first_column;
    const auto put = [&](int column, uint32_t word) { out.put(offset + column, swap_middle_bytes(word)); };
    const int whole = source.columns / 4 * 4;
    for (int column = 0; column < whole; column += 4) put(column, load<uint32_t>(data + column));
    if (uint32_t last = 0; whole < source.columns) {
      std::memcpy(&last, data + whole, source.columns - whole);
      put(whole, last);
    }
    uint8_t carries = 0;
    for (int column = 0; column < source.columns; ++column) carries |= (data[column] & 0x7f) + 1;
    return carries & 0x80;
  }

  // Returns a column's unscaled weight, times 2^-120.
  static MOE_INLINE F32 code(Block codes, int step, int column) {
    return tiny_e4m3(codes.skip(kFloatStep * step).u32(column / 4 * 4) << (24 - column % 2 * 16 - column / 2 % 2 * 8));
  }

#ifdef MOE_BYTE_PERMUTES
  // Returns the unscaled weights of two columns, as bf16.
  static MOE_INLINE U32 code_pair(Block codes, int step, int index) {
    const U32 word = codes.skip(kPairStep * step).u32(index / 2 * 4);
    const U32 low = look_up_128(kE4m3AsBf16.data(), word);
    const U32 high = look_up_128(kE4m3AsBf16.data() + 128, word) | (word & 0x80808080);
    return ((index % 2 ? low >> 8 : low) & 0x00ff00ff) | ((index % 2 ? high : high << 8) & 0xff00ff00);
  }
#endif
};

// Block: a scale for each row, then its codes, padded with zeros to whole steps.
struct Fp8 : Fp8Codes {
  static int block_bytes(int columns, Dtype scale_type) { return size_of(scale_type) + round_up(columns, kPairStep); }
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    const int width = out.put_scale(source);
    if (pack_codes(source, out, width)) width == 4 ? out.put(0, ~uint32_t{0}) : out.put(0, uint16_t{0xffff});
  }
  static MOE_INLINE F32 weight(Block block, int step, int column) {
    return code(block.after_scale(), step, column) * (block.stored_scale() * kScaleFactor);
  }
  static MOE_INLINE F32 unscaled(Block block, int step, int column) {
    return code(block.after_scale(), step, column) * 0x1p120f;
  }
  static MOE_INLINE Block e4m3(Block block) { return block.after_scale(); }
  static MOE_INLINE F32 block_scale(Block block) { return block.stored_scale() * (1 / kOutputFactor); }
#ifdef MOE_BYTE_PERMUTES
  static MOE_INLINE U32 pair(Block block, int step, int index) { return code_pair(block.after_scale(), step, index); }
#endif
};

// The codec for scales that span whole tiles. Block: one fp32 scale, in the space of a one-byte field, then the codes.
struct Fp8TileScale : Fp8Codes {
  static int block_bytes(int columns, Dtype) { return 1 + round_up(columns, kPairStep); }
  static void pack(const SourceBlock& source, BlockWriter out) {
    if (out.row == 0) store(out.block, scale_as_float(source) * kScaleFactor);
    if (pack_codes(source, out, 1)) store(out.block, __builtin_nanf(""));
  }
  static MOE_INLINE F32 weight(Block block, int step, int column) {
    return code(block.skip(1), step, column) * load<float>(block.start);
  }
  static MOE_INLINE F32 unscaled(Block block, int step, int column) {
    return code(block.skip(1), step, column) * 0x1p120f;
  }
  static MOE_INLINE Block e4m3(Block block) { return block.skip(1); }
  static MOE_INLINE F32 block_scale(Block block) { return splat(load<float>(block.start) * 0x1p-120f); }
#ifdef MOE_BYTE_PERMUTES
  static MOE_INLINE U32 pair(Block block, int step, int index) { return code_pair(block.skip(1), step, index); }
#endif

 private:
  static float scale_as_float(const SourceBlock& source) {
    uint8_t field[kTileRows * sizeof(float)] = {};
    BlockWriter{field, 0}.put_scale(source);
    const Layout layout{0, 0, 0, source.scale_type, nullptr};
    return Block{field, 0, &layout}.stored_scale()[0];
  }
};

#ifndef MOE_DEVICE_CODE
// Mxfp8's shortcut for blocks in which no scale is above one, as in real checkpoints. Then 2^120 fits into the scales,
// which saves a multiplication.
struct Mxfp8UpToOne {
  static MOE_INLINE bool applies(Block block) {
    return !((load<uint64_t>(block.start) | load<uint64_t>(block.start + 8)) & 0x8080808080808080);
  }
  // Does what tiny_e4m3 does, on two codes at once.
  static MOE_INLINE F32 weight(Block block, int step, int column) {
    using I16 = int16_t __attribute__((vector_size(sizeof(U32))));
    const U32 word = block.skip(1 + kFloatStep * step).u32(column / 4 * 4);
    const U32 both = (U32)((I16)(column / 2 % 2 ? word : word << 8) >> 4) & 0x87f087f0;
    return as_float(column % 2 ? both & 0xffff0000 : both << 16) * as_float((block.u8(0) + 120) << 23);
  }
};
#endif

// Block: an E8M0 scale, then 32 codes. The scale 255 is NaN: it is read as infinity, over codes that were left as
// zeros.
struct Mxfp8 {
#ifndef MOE_DEVICE_CODE
  using Shortcut = Mxfp8UpToOne;
#endif

  static int block_bytes(int, Dtype) { return 33; }
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    const uint8_t scale = source.scales[source.index];
    const bool is_nan = scale == 255 || Fp8Codes::pack_codes(source, out, 1);
    out.put(0, is_nan ? uint8_t{255} : scale);
    for (int column = 0; is_nan && column < 32; column += 4) out.put(1 + column, uint32_t{0});
  }
  static MOE_INLINE F32 weight(Block block, int step, int column) {
    return unscaled(block, step, column) * block_scale(block);
  }
  static MOE_INLINE F32 unscaled(Block block, int step, int column) {
    return Fp8Codes::code(block.skip(1), step, column) * 0x1p120f;
  }
  static MOE_INLINE Block e4m3(Block block) { return block.skip(1); }
  // The scale 0 is 2^-127, which is subnormal.
  static MOE_INLINE F32 block_scale(Block block) {
    return as_float((U32)larger((I32)(block.u8(0) << 23), I32{} + (1 << 22)));
  }
#ifdef MOE_BYTE_PERMUTES
  static MOE_INLINE U32 pair(Block block, int step, int index) {
    return Fp8Codes::code_pair(block.skip(1), step, index);
  }
#endif
};

}  // namespace moe
