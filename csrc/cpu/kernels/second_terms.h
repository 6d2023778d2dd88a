// Chooses the steps of an encoded row that get a second term, by the rules of common/refinement.h, and encodes those.
#pragma once

#include <algorithm>

#include "common/refinement.h"

namespace moe {

template <class Steps>
class SecondTerms {
  using Input = typename Steps::Input;
  static constexpr int kGroupColumns = Steps::kColumns / Steps::kGroups;
  static constexpr int kSpanSteps = kSpanColumns / Steps::kColumns;

 public:
  static void encode(float* values, int steps, const RefinementRule& rule, const uint8_t* encoded, uint8_t* flags,
                     uint8_t* terms) {
    const Input* first = reinterpret_cast<const Input*>(encoded);
    if (rule.shares_span) {
      for (int step = 0; step < steps; step += kSpanSteps)
        choose_in_span(first + step, std::min(kSpanSteps, steps - step), rule, flags + step);
    } else {
      for (int step = 0; step < steps; ++step) flags[step] = is_chosen_by_itself(first[step], rule);
    }
    for (int step = 0; step < steps; ++step) {
      if (__builtin_expect(flags[step], 0))
        Steps::encode_remainder(values + step * Steps::kColumns, first[step], reinterpret_cast<Input*>(terms)[step]);
    }
  }

 private:
  static MOE_INLINE bool is_chosen_by_itself(const Input& input, const RefinementRule& rule) {
    bool is_chosen = false;
    for (int index = 0; index < Steps::kGroups; ++index) {
      const RoundedGroup group = Steps::rounded(input, index, rule.clip);
      is_chosen |= group.scale > 0 && needs_refining_by_itself(group, kGroupColumns, rule.tolerance);
    }
    return is_chosen;
  }

  // Takes the coarsest groups, one scale after another, for as long as the error of those left is too large.
  static void choose_in_span(const Input* inputs, int steps, const RefinementRule& rule, uint8_t* flags) {
    RoundedGroup groups[kSpanSteps * Steps::kGroups];
    const int count = steps * Steps::kGroups;
    for (int index = 0; index < count; ++index)
      groups[index] = Steps::rounded(inputs[index / Steps::kGroups], index % Steps::kGroups, rule.clip);
    float chosen_from = INFINITY;
    for (;;) {
      float coarsest = 0;
      for (int index = 0; index < count; ++index)
        coarsest = std::max(coarsest, groups[index].scale < chosen_from ? groups[index].scale : 0);
      if (coarsest == 0) break;
      ErrorBalance balance;
      for (int index = 0; index < count; ++index) balance.add(groups[index], coarsest, kGroupColumns);
      if (!balance.exceeds(rule.tolerance)) break;
      chosen_from = coarsest;
    }
    std::fill_n(flags, steps, 0);
    for (int index = 0; index < count; ++index) flags[index / Steps::kGroups] |= groups[index].scale >= chosen_from;
  }
};

}  // namespace moe
