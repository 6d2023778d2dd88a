// One step of a float codec: kFloatStep columns against fp32 inputs.
#pragma once

#include "formats/codec.h"

namespace moe {

struct FloatSteps {
  static constexpr int kColumns = kFloatStep;
  // The most inputs that `accumulate` takes at once.
  static constexpr int kInputs = kFloatInputs;
  // How many tiles run at once for a single input. One reads memory fastest, but would wait on each sum's last
  // addition.
  static constexpr int kStreams = kVectorsPerTile == 1 ? 4 : 2;
  // Whether `encode` rounds the inputs.
  static constexpr bool kLossy = false;

  struct Input {
    float values[kColumns];
  };

  // A codec for a step that has been decoded already.
  struct Unpacked {
    static constexpr int kRowBytes = 4 * kColumns;
    static MOE_INLINE F32 weight(Block block, int, int column) { return block.f32(4 * column); }
  };

  // Decodes a step, and writes it in the form of Unpacked.
  template <class Codec>
  static MOE_INLINE void unpack(Block block, int step, BlockWriter out) {
    F32 weights[kColumns];  // read before anything is written, so that the reads can share work
    MOE_UNROLL
    for (int column = 0; column < kColumns; ++column) weights[column] = Codec::weight(block, step, column);
    MOE_UNROLL
    for (int column = 0; column < kColumns; ++column) out.put_lanes(4 * column, weights[column]);
  }

  // Converts a step of one input to the form that `accumulate` takes. If the last argument is set, lossy steps leave
  // their rounding error in `values`.
  static MOE_INLINE void encode(float* values, Input& out, bool) { out = load<Input>(values); }

  // Adds one step's products to the totals. `tile` is at row 0. In a panel, further tiles may follow it.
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
