// One step of an integer codec: 32 columns against 8-bit inputs.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "common/refinement.h"
#include "formats/codec.h"

namespace moe {

// float_steps.h explains the members that all kinds of step have.
template <Codes kCodes>
struct IntegerSteps {
  static constexpr int kColumns = kIntegerStep;
  static constexpr int kInputs = kIntegerInputs;
#ifdef MOE_ONE_STREAM
  static constexpr int kStreams = 1;
#else
  static constexpr int kStreams = kVectorsPerTile == 1 ? 2 : 1;  // narrower vectors lack the registers for two
#endif
  static constexpr bool kLossy = true;
  static constexpr int kGroups = kColumns / kCodes.group;
  static constexpr int kGroupQuads = kCodes.group / 4;
  using GroupDot = Dot<kCodes.max, kCodes.zero, kCodes.group>;

  struct Input {
    int8_t values[kColumns];
    float scales[kGroups];
    uint32_t seeds[kGroups];
    float sums[kCodes.offset ? kGroups : 0];  // what multiplies the offsets
  };

  // A codec for a step that has been decoded already. Row: 32 codes, the scales, then the offsets.
  struct Unpacked {
    static constexpr int kRowBytes = kColumns + 4 * kGroups * (1 + kCodes.offset);
    static MOE_INLINE U32 codes(Block block, int, int quad) { return block.u32(4 * quad); }
    static MOE_INLINE F32 scale(Block block, int, int group) { return block.f32(kColumns + 4 * group); }
    static MOE_INLINE F32 offset(Block block, int, int group) { return scale(block, 0, kGroups + group); }
  };

  template <class Codec>
  static MOE_INLINE void unpack(Block block, int step, BlockWriter out) {
    U32 quads[kColumns / 4];  // read before anything is written, so that the reads can share work
    MOE_UNROLL
    for (int quad = 0; quad < kColumns / 4; ++quad) quads[quad] = Codec::codes(block, step, quad);
    MOE_UNROLL
    for (int quad = 0; quad < kColumns / 4; ++quad) out.put_lanes(4 * quad, quads[quad]);
    MOE_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      out.put_lanes(kColumns + 4 * group, Codec::scale(block, step, group));
      if constexpr (kCodes.offset) out.put_lanes(kColumns + 4 * (kGroups + group), Codec::offset(block, step, group));
    }
  }

  // Returns the smallest scale for a group at which the tier's dot product cannot overflow. Magnitudes are compared as
  // integers, where NaN is the largest, so that it reaches the output.
  static MOE_INLINE float choose_scale(const float* values) {
    int32_t single = 0;
    int32_t pair = 0;
    for (int i = 0; i < kCodes.group; ++i) single = std::max(single, std::bit_cast<int32_t>(values[i]) & 0x7fffffff);
    const float scale = std::bit_cast<float>(single) * (1.0f / 127);
    if constexpr (GroupDot::kPairLimit >= 254) return scale;
    for (int i = 0; i < kCodes.group; i += 2) {
      pair = std::max(pair, std::bit_cast<int32_t>(0.5f * std::fabs(values[i]) + 0.5f * std::fabs(values[i + 1])));
    }
    // Rounding adds at most one to a pair.
    return std::max(scale, std::bit_cast<float>(pair) * (2 / (GroupDot::kPairLimit - 0.25f)));
  }

  static MOE_INLINE void encode(float* values, Input& out, bool keep_remainder) {
    for (int group = 0; group < kGroups; ++group) {
      int32_t rounded[kCodes.group];
      float* const group_values = values + group * kCodes.group;
      const float scale = encode_group(group_values, out, group, rounded);
      if (!keep_remainder) continue;
      for (int i = 0; i < kCodes.group; ++i) group_values[i] -= scale * float(rounded[i]);
    }
  }

  // Encodes a step, and describes its groups. Reading `out` back for that would wait for the stores' cache misses.
  static MOE_INLINE void encode_and_describe(const float* values, Input& out, int clip, RoundedGroup* groups) {
    for (int group = 0; group < kGroups; ++group) {
      int32_t rounded[kCodes.group];
      const float scale = encode_group(values + group * kCodes.group, out, group, rounded);
      int16_t levels[kCodes.group];
      for (int i = 0; i < kCodes.group; ++i) levels[i] = std::min<uint8_t>(std::abs(int8_t(rounded[i])), clip);
      int squares = 0;
      for (int i = 0; i < kCodes.group; ++i) squares += levels[i] * levels[i];
      groups[group] = rounded_group(scale, squares, clip);
    }
  }

  // Encodes the rounding error of `first` as a second term. It needs the original values, and overwrites them.
  static MOE_INLINE void encode_remainder(float* values, const Input& first, Input& second) {
    for (int i = 0; i < kColumns; ++i) values[i] -= first.scales[i / kCodes.group] * float(first.values[i]);
    encode(values, second, false);
  }

  // Rounds one group into `out`, and returns its scale. It leaves the codes in `rounded` too.
  static MOE_INLINE float encode_group(const float* __restrict values, Input& __restrict out, int group,
                                       int32_t (&rounded)[kCodes.group]) {
    float scale = choose_scale(values);
    if (scale < 0x1p-120f) scale = 0;
    const float inverse = scale == 0 ? 0 : 1 / scale;
    out.scales[group] = scale;
    for (int i = 0; i < kCodes.group; ++i) {
      rounded[i] = std::bit_cast<uint32_t>(values[i] * inverse + kRounder) - std::bit_cast<uint32_t>(kRounder);
    }
    for (int i = 0; i < kCodes.group; ++i) out.values[group * kCodes.group + i] = int8_t(rounded[i]);
    using Quad = uint32_t __attribute__((vector_size(16)));
    Quad sum{};
    for (int quad = 0; quad < kGroupQuads; ++quad) sum += load<Quad>(rounded + 4 * quad);
    const int first = int16_t(sum[0] + sum[1]);
    const int second = int16_t(sum[2] + sum[3]);
    out.seeds[group] = GroupDot::seed(first, second);
    if constexpr (kCodes.offset) out.sums[group] = scale * float(first + second);
    return scale;
  }

  // Adds one step's products to the totals. `tile` is at row 0. In a panel, further tiles may follow it.
  template <class Codec, int kVectors, int kCount>
  static MOE_INLINE void accumulate(Block tile, int step, const Input* const (&inputs)[kCount],
                                    F32 (&totals)[kVectors][kCount]) {
    const auto rows = [&](int vector) { return tile.vector(vector, Unpacked::kRowBytes); };
    MOE_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      typename GroupDot::Sum sums[kVectors][kCount];
      MOE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        MOE_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[v][i] = GroupDot::start(inputs[i]->seeds[group]);
      }
      MOE_UNROLL
      for (int quad = group * kGroupQuads; quad < (group + 1) * kGroupQuads; ++quad) {
        U32 codes[kVectors];
        MOE_UNROLL
        for (int v = 0; v < kVectors; ++v) codes[v] = Codec::codes(rows(v), step, quad);
        MOE_UNROLL
        for (int i = 0; i < kCount; ++i) {
#ifdef MOE_QUADS_FROM_MEMORY
          if constexpr (kVectors == 1) {
            sums[0][i] = add_quads_at(sums[0][i], codes[0], inputs[i]->values + 4 * quad);
            continue;
          }
#endif
          const uint32_t four = load<uint32_t>(inputs[i]->values + 4 * quad);
          MOE_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[v][i] = GroupDot::add(sums[v][i], codes[v], four);
        }
      }
      MOE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const F32 scale = Codec::scale(rows(v), step, group);
        MOE_UNROLL
        for (int i = 0; i < kCount; ++i) {
          totals[v][i] =
              multiply_add(to_float(GroupDot::finish(sums[v][i])), scale * inputs[i]->scales[group], totals[v][i]);
        }
        if constexpr (kCodes.offset) {
          const F32 offset = Codec::offset(rows(v), step, group);
          MOE_UNROLL
          for (int i = 0; i < kCount; ++i)
            totals[v][i] = multiply_add(offset, splat(inputs[i]->sums[group]), totals[v][i]);
        }
      }
    }
  }
};

}  // namespace moe
