// One step of a codec whose weights are bf16 under an optional scale: 32 columns against bf16 inputs.
#pragma once

#include "formats/codec.h"

namespace moe {

// A codec for a step that has been decoded already. Row: 16 pairs, then the scale.
template <bool kScaled>
struct UnpackedPairs {
  static constexpr int kRowBytes = 2 * kPairStep + 4 * kScaled;
  static MOE_INLINE U32 pair(Block block, int, int index) { return block.u32(4 * index); }
  static MOE_INLINE F32 block_scale(Block block) { return block.f32(2 * kPairStep); }

  template <class Codec>
  static MOE_INLINE void unpack(Block block, int step, BlockWriter out) {
    U32 pairs[kPairStep / 2];  // read before anything is written, so that the reads can share work
    MOE_UNROLL
    for (int index = 0; index < kPairStep / 2; ++index) pairs[index] = Codec::pair(block, step, index);
    MOE_UNROLL
    for (int index = 0; index < kPairStep / 2; ++index) out.put_lanes(4 * index, pairs[index]);
    if constexpr (kScaled) out.put_lanes(2 * kPairStep, Codec::block_scale(block));
  }
};

#ifdef MOE_BF16_DOT
// The steps for tiers with a bf16 dot product. float_steps.h explains the members.
template <bool kScaled>
struct Bf16Steps {
  static constexpr int kColumns = kPairStep;
  static constexpr int kInputs = kScaled ? kIntegerInputs : kFloatInputs;  // a scale needs a second set of sums
  static constexpr int kStreams = 1;
  static constexpr bool kLossy = true;
  using Unpacked = UnpackedPairs<kScaled>;

  struct Input {
    uint32_t pairs[kColumns / 2];
  };

  template <class Codec>
  static MOE_INLINE void unpack(Block block, int step, BlockWriter out) {
    Unpacked::template unpack<Codec>(block, step, out);
  }

  static MOE_INLINE void encode(float* values, Input& out, bool keep_remainder) {
    store(&out, to_bf16(load<F32>(values), load<F32>(values + kLanes)));
    for (int first = 0; keep_remainder && first < kColumns; first += kLanes) {
      store(values + first, load<F32>(values + first) - as_float(load_u16(out.pairs + first / 2) << 16));
    }
  }

  // Adds one step's products to the totals. `tile` is at row 0. In a panel, further tiles may follow it.
  template <class Codec, int kVectors, int kCount>
  static MOE_INLINE void accumulate(Block tile, int step, const Input* const (&inputs)[kCount],
                                    F32 (&totals)[kVectors][kCount]) {
    const auto rows = [&](int vector) { return tile.vector(vector, Unpacked::kRowBytes); };
    F32 unscaled[kVectors][kCount] = {};
    auto& sums = kScaled ? unscaled : totals;
    MOE_UNROLL
    for (int index = 0; index < kColumns / 2; ++index) {
      U32 weights[kVectors];
      MOE_UNROLL
      for (int v = 0; v < kVectors; ++v) weights[v] = Codec::pair(rows(v), step, index);
      MOE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const U32 input = U32{} + inputs[i]->pairs[index];
        MOE_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[v][i] = add_bf16_pairs(sums[v][i], weights[v], input);
      }
    }
    if constexpr (kScaled) {
      MOE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const F32 scale = Codec::block_scale(rows(v));
        MOE_UNROLL
        for (int i = 0; i < kCount; ++i) totals[v][i] = multiply_add(sums[v][i], scale, totals[v][i]);
      }
    }
  }
};
#endif

}  // namespace moe
