// Encodes a row of inputs, with a second term for the steps that the rules of common/refinement.h choose.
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
  // Writes every step to `encoded`. For each chosen step, it also sets its byte of `flags` and writes to `terms`.
  static void encode(float* values, int steps, const RefinementRule& rule, uint8_t* encoded, uint8_t* flags,
                     uint8_t* terms) {
    for (int step = 0; step < steps; step += kSpanSteps) {
      encode_span(values + step * Steps::kColumns, std::min(kSpanSteps, steps - step), rule,
                  reinterpret_cast<Input*>(encoded) + step, flags + step, reinterpret_cast<Input*>(terms) + step);
    }
  }

 private:
  static MOE_INLINE void encode_span(float* values, int steps, const RefinementRule rule, Input* first, uint8_t* flags,
                                     Input* second) {
    RoundedGroup groups[kSpanSteps * Steps::kGroups];
    for (int step = 0; step < steps; ++step)
      Steps::encode_and_describe(values + step * Steps::kColumns, first[step], rule.clip,
                                 groups + step * Steps::kGroups);
    const float chosen_from = rule.shares_span ? finest_chosen_scale(groups, steps * Steps::kGroups, rule) : 0;
    for (int step = 0; step < steps; ++step) {
      bool is_chosen = false;
      for (int index = 0; index < Steps::kGroups; ++index) {
        const RoundedGroup group = groups[step * Steps::kGroups + index];
        is_chosen |= rule.shares_span
                         ? group.scale >= chosen_from
                         : group.scale > 0 && needs_refining_by_itself(group, kGroupColumns, rule.tolerance);
      }
      flags[step] = is_chosen;
      if (__builtin_expect(is_chosen, 0))
        Steps::encode_remainder(values + step * Steps::kColumns, first[step], second[step]);
    }
  }

  // Returns the smallest scale of the groups that get a second term, or infinity if none does. It takes the coarsest
  // groups, one scale after another, for as long as the error of those left is too large.
  static float finest_chosen_scale(const RoundedGroup* groups, int count, const RefinementRule& rule) {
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
    return chosen_from;
  }
};

}  // namespace moe
