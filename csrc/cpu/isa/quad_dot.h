// The dot product of unsigned codes and signed bytes, for tiers that add four products into 32 bits at once.
// They provide add_quads. pair_dot.h explains the members.
#pragma once

namespace moe {

template <int kMax, int kZero, int kColumns>
struct Dot {
  static constexpr int kPairLimit = 2 * 127;  // nothing can overflow
  using Sum = U32;

  static MOE_INLINE uint32_t seed(int first_halves, int second_halves) {
    return -kZero * (first_halves + second_halves);
  }
  static MOE_INLINE Sum start(uint32_t seed) { return U32{} + seed; }
  static MOE_INLINE Sum add(Sum sum, U32 codes, uint32_t inputs) { return add_quads(sum, codes, U32{} + inputs); }
  static MOE_INLINE I32 finish(Sum sum) { return (I32)sum; }
};

}  // namespace moe
