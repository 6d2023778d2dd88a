// Rounds weights to int4 or int8 in groups of 32. Each lane works on a group of its own.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "cpu/kernels/conversions.h"

namespace moe {

// Rounds up to kLanes groups at once.
class Quantizer {
 public:
  static constexpr int kGroup = 32;

  Quantizer(const float* values, int groups, int bits) : groups_(groups), bits_(bits), lowest_(-(1 << (bits - 1))) {
    for (int group = 0; group < groups; ++group) {
      for (int i = 0; i < kGroup; ++i) values_[i][group] = values[group * kGroup + i];
    }
  }

  void write(uint8_t* codes, uint16_t* scales) const {
    const U32 scale = round_to_bf16(choose_scale());
    const F32 inverse = inverse_of(as_float(scale));
    const int per_word = 32 / bits_, words = kGroup / per_word;
    const float zero_point = bits_ == 4 ? 8 : 0;
    for (int index = 0; index < words; ++index) {
      U32 word{};
      for (int i = 0; i < per_word; ++i) {
        const U32 code = (U32)(nearest(values_[index * per_word + i] * inverse) + zero_point + kRounder);
        word |= (code & ((1 << bits_) - 1)) << i * bits_;
      }
      for (int group = 0; group < groups_; ++group) store<uint32_t>(codes + 4 * (group * words + index), word[group]);
    }
    for (int group = 0; group < groups_; ++group) scales[group] = scale[group] >> 16;
  }

 private:
  static F32 inverse_of(F32 scale) { return magnitude(scale) < 0x1p-120f ? F32{} : 1.0f / scale; }
  // Returns the nearest integer within the codes' range.
  F32 nearest(F32 value) const { return at_least(at_most(value, -lowest_ - 1), lowest_) + kRounder - kRounder; }

  // Returns each group's scale. The range reaches one further below zero than above, so the scale takes the sign that
  // puts the largest value there. For int4, a few nearby scales are tried, each refitted by least squares, and the best
  // is kept.
  F32 choose_scale() const {
    F32 extreme{};
    for (const F32 value : values_) extreme = (I32)magnitude(value) > (I32)magnitude(extreme) ? value : extreme;
    F32 best = extreme / lowest_, best_gain{};
    if (bits_ == 8) return best;
    for (const float reach : {8.0f, 7.0f, 7.35f, 7.7f, 8.35f, 8.7f, 9.1f}) {
      const F32 inverse = inverse_of(extreme / -reach);
      F32 along{}, length{};
      for (const F32 value : values_) {
        const F32 code = nearest(value * inverse);
        along = multiply_add(code, value, along);
        length = multiply_add(code, code, length);
      }
      const F32 scale = along / length, gain = scale * along;  // how much of the squared length the codes explain
      best = gain > best_gain ? scale : best;
      best_gain = gain > best_gain ? gain : best_gain;
    }
    return best;
  }

  F32 values_[kGroup] = {};
  const int groups_, bits_;
  const float lowest_;
};

// Writes the codes of any number of groups, and a bf16 scale for each.
inline void quantize(const float* values, int groups, int bits, uint8_t* codes, uint16_t* scales) {
  for (int first = 0; first < groups; first += kLanes) {
    const Quantizer quantizer(values + first * Quantizer::kGroup, std::min(kLanes, groups - first), bits);
    quantizer.write(codes + first * Quantizer::kGroup * bits / 8, scales + first);
  }
}

}  // namespace moe
