// The interface of a codec, which packs and decodes one format, and the helpers that codecs share.
// Codecs use the vector types and loads of whichever tier or device was included before them.
// A step is the columns that a kernel takes at a time. A quad is four columns, and an octet eight.
//
// Every codec has:
//   block_bytes(columns, scale_type)   one row's share of a block of that many columns
//   pack(source, writer)               rearranges that share, without loss
// An integer codec decodes steps of 32 columns, as weight = scale * (code - zero) + offset:
//   kCodes                             the range of its codes
//   codes(block, step, quad)           columns 4 * quad to 4 * quad + 3 of the step, one unsigned byte each
//   scale(block, step, group)          and offset(...), if kCodes says so
//   kBlockSteps                        if every block has that many, and more than one
// A float codec decodes steps of kFloatStep columns:
//   weight(block, step, column)
//   unscaled(block, step, column)      and block_scale(block), its two factors, if it has a scale
//   Shortcut                           optional: the same weights for less work, in the blocks to which it `applies`
// If its weights are bf16 numbers, it also decodes steps of 32 columns for the tiers that multiply those:
//   pair(block, step, index)           columns 2 * index and 2 * index + 1 of the step, unscaled
// GPUs decode two kinds of code in ways of their own, so their codecs say where those are:
//   e4m3(block)                        its bytes, in the order of Fp8Codes
//   e2m1(block, step)                  four words, whose low nibbles are a quad, and high ones that kQuadsApart later
// Any may have a kOutputFactor, which multiplies every weight, and a kRowScaleBytes: then each row starts with a scale
// of its own, in fp16 or fp32, which multiplies its sums. A tile keeps those as one field before its blocks.
#pragma once

#include "formats/layout.h"

namespace moe {

// The columns in a step of each kind of codec.
inline constexpr int kIntegerStep = 32;
inline constexpr int kFloatStep = 8;
inline constexpr int kPairStep = 32;

// Describes an integer codec's codes, which run from 0 to `max`, and stand for zero at `zero`.
struct Codes {
  int max;
  int zero;
  int group = kIntegerStep;  // columns under one scale: 32 or 16
  bool offset = false;
};

template <class Codec>
concept IntegerCodec = requires { Codec::kCodes; };

template <class Codec>
concept PairCodec = requires { &Codec::pair; };
template <class Codec>
concept ScaledFloatCodec = requires { &Codec::block_scale; };
template <class Codec>
concept E4m3Codec = requires { &Codec::e4m3; };
template <class Codec>
concept E2m1Codec = requires { &Codec::e2m1; };

// Reads a field of kLanes rows of a block, one row to a lane.
struct Block {
  const uint8_t* start;
  int row;
  const Layout* layout;

  MOE_INLINE const uint8_t* field(int offset, int width) const {
    return start + ptrdiff_t{kTileRows} * offset + row * width;
  }
  // Returns a view whose offsets start `bytes` further into each row.
  MOE_INLINE Block skip(int bytes) const { return {start + ptrdiff_t{kTileRows} * bytes, row, layout}; }
  // Returns a view of the `index`th run of kLanes rows. It counts on through the blocks that follow this one, each with
  // rows of `row_bytes`.
  MOE_INLINE Block vector(int index, int row_bytes) const {
    return Block{start, index % kVectorsPerTile * kLanes, layout}.skip(index / kVectorsPerTile * row_bytes);
  }

  MOE_INLINE U32 u8(int offset) const { return load_u8(field(offset, 1)); }
#ifdef MOE_SIGNED_LOADS
  MOE_INLINE I32 i8(int offset) const { return load_i8(field(offset, 1)); }
#else
  MOE_INLINE I32 i8(int offset) const { return (I32)(u8(offset) << 24) >> 24; }
#endif
  MOE_INLINE U32 u16(int offset) const { return load_u16(field(offset, 2)); }
  MOE_INLINE U32 u32(int offset) const { return load<U32>(field(offset, 4)); }
  MOE_INLINE F32 f16(int offset) const { return load_f16(field(offset, 2)); }
  MOE_INLINE F32 bf16(int offset) const { return as_float(u16(offset) << 16); }
  MOE_INLINE F32 f32(int offset) const { return load<F32>(field(offset, 4)); }

  // Returns the codebook's values for four nibbles, each in a byte of its own.
  MOE_INLINE U32 look_up(U32 indices) const { return look_up_bytes(layout->codebook, indices); }

  // Returns the scale that BlockWriter::put_scale wrote. `after_scale` views the fields that follow it.
  MOE_INLINE F32 stored_scale() const {
#ifdef MOE_DEVICE_CODE
    // With no branch, after which the codes' loads would have to wait for this one.
    const I32 is_bf16 = I32{} - (layout->scale_type == Dtype::kBF16);
    F32 scale = select(is_bf16, bf16(0), f16(0));
    if (layout->scale_type == Dtype::kF32) scale = f32(0);
    return scale;
#else
    return layout->scale_type == Dtype::kBF16 ? bf16(0) : layout->scale_type == Dtype::kF16 ? f16(0) : f32(0);
#endif
  }
  MOE_INLINE Block after_scale() const { return skip(layout->scale_type == Dtype::kF32 ? 4 : 2); }
};

// The bytes of the scale that starts each row, or 0 if the codec has none.
template <class Codec>
inline constexpr int kRowPrefix = 0;
template <class Codec>
  requires(Codec::kRowScaleBytes > 0)
inline constexpr int kRowPrefix<Codec> = Codec::kRowScaleBytes;

// A base for codecs whose speed is limited by table look-ups. They gain nothing from longer loops, or from several
// streams.
struct BoundByLookUps {};

// The steps in a block if the codec fixes their number, or else 1.
template <class Codec>
inline constexpr int kKnownSteps = 1;
template <class Codec>
  requires(Codec::kBlockSteps > 1)
inline constexpr int kKnownSteps<Codec> = Codec::kBlockSteps;

// Returns the sums times their rows' scales, if the codec has those. `tile` points to the start of a tile.
template <class Codec>
MOE_INLINE F32 scale_rows(Block tile, F32 sums) {
  if constexpr (kRowPrefix<Codec> == 0) return sums;
  return sums * (kRowPrefix<Codec> == 2 ? tile.f16(0) : tile.f32(0));
}

// Returns the low (0) or high (1) nibble of every byte.
MOE_INLINE U32 nibbles(U32 word, int half) { return (word >> 4 * half) & 0x0f0f0f0f; }

MOE_INLINE uint32_t swap_middle_bytes(uint32_t word) {
  const uint32_t swap = (word ^ word >> 8) & 0x0000ff00;
  return word ^ (swap | swap << 8);
}

// Returns eight 4-bit codes with columns 0-3 in the low nibbles and 4-7 in the high ones, so that one mask yields a
// quad. Checkpoints store them in column order.
MOE_INLINE uint32_t split_nibbles(uint32_t word) {
  word = swap_middle_bytes(word);
  const uint32_t swap = (word ^ (word >> 4)) & 0x00f000f0;
  return word ^ (swap | swap << 4);
}

// Writes a block's 4-bit codes from `offset` on, in the order of split_nibbles.
MOE_INLINE void pack_nibbles(const SourceBlock& source, BlockWriter out, int offset) {
  const uint8_t* data = source.data + source.first_column / 2;
  for (int byte = 0; byte < source.columns / 2; byte += 4)
    out.put(offset + byte, split_nibbles(load<uint32_t>(data + byte)));
}

// Writes signed bytes as unsigned codes, by adding 128 to each.
MOE_INLINE void pack_signed_bytes(const uint8_t* data, int count, BlockWriter out, int offset) {
  for (int byte = 0; byte < count; byte += 4) out.put(offset + byte, load<uint32_t>(data + byte) ^ 0x80808080);
}

// Returns a quad of the codes that pack_nibbles wrote.
MOE_INLINE U32 packed_nibbles(Block codes, int step, int quad) {
  return nibbles(codes.skip(16 * step).u32(quad / 2 * 4), quad % 2);
}

}  // namespace moe
