// Rounds weights to 8, 6 or 4 bits in groups of 32. Each lane works on a group of its own.
#pragma once

#include <algorithm>
#include <iterator>
#include <utility>

#include "cpu/kernels/conversions.h"

namespace moe {

inline constexpr int kGroup = 32;
using GroupValues = F32[kGroup];
using GroupCodes = U32[kGroup];

MOE_INLINE F32 inverse_of(F32 scale) { return magnitude(scale) < 0x1p-120f ? F32{} : 1.0f / scale; }

// Returns the nearest number from `lowest` to `highest`. NaN gives the highest.
MOE_INLINE F32 clamped(F32 value, float lowest, float highest) {
  value = value < highest ? value : splat(highest);
  return value > lowest ? value : splat(lowest);
}

// Returns a word whose bytes are the codes of a quad of columns.
MOE_INLINE U32 quad_of(const GroupCodes& codes, int first) {
  return codes[first] | codes[first + 1] << 8 | codes[first + 2] << 16 | codes[first + 3] << 24;
}

// Returns the whole part of a number that is not negative, or `highest` if that is less.
MOE_INLINE U32 whole_part(F32 value, int highest) {
  const I32 whole = __builtin_convertvector(value, I32);
  return (U32)(whole < highest ? whole : I32{} + highest);
}

// Each target has:
//   kWords               the words that a group's codes take
//   word(codes, index)   one of those words
// One whose scale is searched for works on values from -1 to 1, relative to their group's largest. It also has:
//   kReaches             the levels at which that value is tried. The first is the furthest that it may ever go.
//   code(value, reach)   the code of the level that is nearest to value * reach
//   level(code)

// The codes of `int8`.
struct EightBits {
  static constexpr int kWords = 8;
  static MOE_INLINE U32 word(const GroupCodes& codes, int index) { return quad_of(codes, 4 * index); }
};

// The codes of `q6_0`: two words of their top two bits, and four of their nibbles.
struct SixBits {
  static constexpr int kWords = 6;
  static constexpr float kReaches[] = {-32.2f, -31.8f, -31.4f, -31.0f, -30.5f, -30.0f};
  static MOE_INLINE U32 code(F32 value, F32 reach) { return whole_part(multiply_add(value, reach, splat(32.5f)), 63); }
  static MOE_INLINE F32 level(U32 code) { return to_float(code) - 32; }
  static MOE_INLINE U32 word(const GroupCodes& codes, int index) {
    if (index >= 2) {
      return (quad_of(codes, 4 * index - 8) & 0x0f0f0f0f) | (quad_of(codes, 4 * index + 8) & 0x0f0f0f0f) << 4;
    }
    const auto top_bits = [&](int first) { return quad_of(codes, first + 4 * index) >> 4 & 0x03030303; };
    return top_bits(0) | top_bits(16) << 2 | top_bits(8) << 4 | top_bits(24) << 6;
  }
};

// The codes of `iq4_nl`, whose 16 levels lie closer together near zero, where most weights are.
struct FourBits {
  static constexpr int kWords = 4;
  // On Granite's experts, three times as many would lower the error by only 0.7%.
  static constexpr float kReaches[] = {-135, -125, -109, 114};
  // The levels, raised by 127.
  static constexpr uint8_t kLevels[] = {0, 23, 44, 62, 78, 92, 105, 117, 128, 140, 152, 165, 180, 196, 216, 240};

  // This curve passes each integer within a tenth of a step of the midpoint between two levels.
  static MOE_INLINE U32 code(F32 value, F32 reach) {
    const F32 slope = multiply_add(magnitude(value), -2.3007e-4f * magnitude(reach) * reach, 0.089725f * reach);
    return whole_part(multiply_add(value, slope, splat(8.3666f)), 15);
  }
  static MOE_INLINE F32 level(U32 code) { return to_float((I32)look_up_bytes(kLevels, code) - 127); }
  static MOE_INLINE U32 word(const GroupCodes& codes, int index) {
    return quad_of(codes, 4 * index) | quad_of(codes, 4 * index + 16) << 4;
  }
};

// Returns the scale that leaves the least squared error, of those that are fitted to the codes at each reach.
template <class Target>
MOE_INLINE F32 best_scale(const GroupValues& values) {
  constexpr int kTries = std::size(Target::kReaches);
  constexpr int kAtOnce = 2;  // so that no sum waits for the one before it
  F32 best{};
  F32 best_gain{};
  MOE_ROLLED
  for (int first = 0; first < kTries; first += kAtOnce) {
    F32 along[kAtOnce] = {};
    F32 length[kAtOnce] = {};
    for (const F32 value : values) {
      for (int i = 0; i < kAtOnce; ++i) {
        const F32 level = Target::level(Target::code(value, splat(Target::kReaches[first + i])));
        along[i] = multiply_add(level, value, along[i]);
        length[i] = multiply_add(level, level, length[i]);
      }
    }
    for (int i = 0; i < kAtOnce; ++i) {
      const F32 scale = along[i] * inverse_of(length[i]);
      const F32 gain = scale * along[i];  // how much of the squared length the codes explain
      best = gain > best_gain ? scale : best;
      best_gain = gain > best_gain ? gain : best_gain;
    }
  }
  return best;
}

// Chooses the codes, and returns the bits of their scale in fp16. A scale of least squares would shrink every weight a
// little, and that adds up over a row where the other errors cancel. So the last one keeps the weights' gain at 1.
template <class Target>
MOE_INLINE U32 round_groups(GroupValues& values, F32 extreme, GroupCodes& codes) {
  const F32 to_relative = inverse_of(extreme);
  for (F32& value : values) {
    value *= to_relative;
    value = value == value ? value : F32{};  // `extreme` takes NaN and infinity to the scale
  }
  const F32 reach = clamped(inverse_of(best_scale<Target>(values)), Target::kReaches[0], -Target::kReaches[0]);
  F32 along{};
  F32 length{};
  for (int i = 0; i < kGroup; ++i) {
    codes[i] = Target::code(values[i], reach);
    along = multiply_add(Target::level(codes[i]), values[i], along);
    length = multiply_add(values[i], values[i], length);
  }
  uint16_t halves[kLanes];
  store_f16(halves, extreme * length * inverse_of(along));
  return load_u16(halves);
}

// Eight bits need no search, and their scale is in bf16. The range reaches one further below zero than above, so the
// scale takes the sign that puts the largest value there.
template <>
MOE_INLINE U32 round_groups<EightBits>(GroupValues& values, F32 extreme, GroupCodes& codes) {
  const U32 scale = round_to_bf16(extreme / -128.0f);
  const F32 inverse = inverse_of(as_float(scale));
  for (int i = 0; i < kGroup; ++i) codes[i] = (U32)(clamped(values[i] * inverse, -128, 127) + kRounder) & 255;
  return scale >> 16;
}

// Gives each lane one of `count` groups. Any further lanes repeat the last.
template <int... kLane>
MOE_INLINE void transpose(const float* from, int count, GroupValues& values, std::integer_sequence<int, kLane...>) {
  const float* const groups[] = {from + std::min(kLane, count - 1) * kGroup...};
  for (int i = 0; i < kGroup; ++i) values[i] = F32{groups[kLane][i]...};
}

template <class Target>
void quantize_to(const float* from, int groups, uint8_t* out, uint16_t* scales) {
  for (int first = 0; first < groups; first += kLanes) {
    const int count = std::min(kLanes, groups - first);
    GroupValues values;
    transpose(from + first * kGroup, count, values, std::make_integer_sequence<int, kLanes>());
    F32 extreme{};  // as an integer, NaN is the largest, so it reaches the scale
    for (const F32 value : values) extreme = (I32)magnitude(value) > (I32)magnitude(extreme) ? value : extreme;
    GroupCodes codes;
    const U32 scale = round_groups<Target>(values, extreme, codes);
    U32 words[Target::kWords];
    for (int index = 0; index < Target::kWords; ++index) words[index] = Target::word(codes, index);
    for (int lane = 0; lane < count; ++lane) {
      scales[first + lane] = scale[lane];
      for (int index = 0; index < Target::kWords; ++index)
        store<uint32_t>(out + 4 * ((first + lane) * Target::kWords + index), words[index][lane]);
    }
  }
}

// Writes the codes of any number of groups, and a scale for each.
inline void quantize(const float* values, int groups, int bits, uint8_t* codes, uint16_t* scales) {
  if (bits == 8) return quantize_to<EightBits>(values, groups, codes, scales);
  if (bits == 6) return quantize_to<SixBits>(values, groups, codes, scales);
  quantize_to<FourBits>(values, groups, codes, scales);
}

}  // namespace moe
