// The dot product of unsigned codes and signed bytes, for tiers that can only multiply adjacent pairs into 16 bits.
// They provide multiply_pairs and widen_pairs.
#pragma once

#include <algorithm>
#include <type_traits>

namespace moe {

// Sums (code - kZero) * input over kColumns columns, four at a time.
template <int kMax, int kZero, int kColumns>
struct Dot {
  // Above this, the magnitudes of two adjacent inputs could overflow 16 bits.
  static constexpr int kPairLimit = 32767 / kMax;
  // Sums may wrap on the way, so they can stay in 16 bits whenever the result fits.
  static constexpr bool kNarrow = std::max(kZero, kMax - kZero) * 127 * (kColumns / 2) <= 32767;
  using Sum = std::conditional_t<kNarrow, U16, U32>;

  // Returns the value to start a sum from, so that kZero is subtracted from every code. It takes the sums of the inputs
  // in the first and the second half of each quad.
  static MOE_INLINE uint32_t seed(int first_halves, int second_halves) {
    if constexpr (kNarrow) return uint16_t(-kZero * first_halves) | uint32_t(-kZero * second_halves) << 16;
    return -kZero * (first_halves + second_halves);
  }

  static MOE_INLINE Sum start(uint32_t seed) { return kZero == 0 ? Sum{} : (Sum)(U32{} + seed); }  // saves an addition

  // Returns `sum` plus the products of each lane's quad of codes with a quad of inputs.
  static MOE_INLINE Sum add(Sum sum, U32 codes, uint32_t inputs) {
    const U16 pairs = multiply_pairs(codes, U32{} + inputs);
    if constexpr (kNarrow) {
      sum += pairs;
    } else {
      sum += (U32)widen_pairs(pairs);
    }
    hide_from_optimizer(sum);  // or the chain of sums becomes a tree, which needs more registers than there are
    return sum;
  }

  // Returns the total of each lane.
  static MOE_INLINE I32 finish(Sum sum) {
    if constexpr (kNarrow) {
      return widen_pairs(sum);
    } else {
      return (I32)sum;
    }
  }
};

}  // namespace moe
