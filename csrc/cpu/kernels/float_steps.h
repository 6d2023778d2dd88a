// One step of a float codec: kFloatStep columns against fp32 inputs.
#pragma once

#include "formats/codec.h"

namespace moe {

struct FloatSteps {
  static constexpr int kColumns = kFloatStep;
  static constexpr int kInputs = kFloatInputs;
  // Tiles at once for a single input. One reads memory fastest, but here it would wait on each sum's last addition.
  static constexpr int kStreams = kVectorsPerTile == 1 ? 4 : 2;
  static constexpr bool kLossy = false;

  struct Input {
    float values[kColumns];
  };

  // A step with nothing left to decode, as a codec.
  struct Unpacked {
    static constexpr int kRowBytes = 4 * kColumns;
    static MOE_INLINE F32 weight(Block block, int, int column) { return block.f32(4 * column); }
  };

  template <class Codec>
  static MOE_INLINE void unpack(Block block, int step, BlockWriter out) {
    F32 weights[kColumns];  // read before anything is written, so that the reads can share work
    MOE_UNROLL
    for (int column = 0; column < kColumns; ++column) weights[column] = Codec::weight(block, step, column);
    MOE_UNROLL
    for (int column = 0; column < kColumns; ++column) out.put_lanes(4 * column, weights[column]);
  }

  static MOE_INLINE void encode(float* values, Input& out, bool) { out = load<Input>(values); }

  // `tile` is at row 0. In a panel, further tiles may follow it.
  template <class Codec, int kVectors, int kCount>
  static MOE_INLINE void accumulate(Block tile, int step, const Input* const (&inputs)[kCount],
                                    F32 (&totals)[kVectors][kCount]) {
    if constexpr (requires { typename Codec::Shortcut; }) {
      if (__builtin_expect(Codec::Shortcut::applies(tile), 1))
        return accumulate<typename Codec::Shortcut>(tile, step, inputs, totals);
    }
    MOE_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      F32 weights[kVectors];
      MOE_UNROLL
      for (int v = 0; v < kVectors; ++v) weights[v] = Codec::weight(tile.vector(v, Unpacked::kRowBytes), step, column);
      MOE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const F32 input = splat(inputs[i]->values[column]);
        MOE_UNROLL
        for (int v = 0; v < kVectors; ++v) totals[v][i] = multiply_add(weights[v], input, totals[v][i]);
      }
    }
  }
};

}  // namespace moe
