// Where `fast` gives a group of inputs a second term.
//
// A group is rounded to 8 bits under one scale, which its largest value sets. The weights may well ignore that value,
// so the rounding error is held against what is left of the inputs without each group's three largest. Second terms go
// to the groups with the largest errors, until the error of the others is within a tolerance. The choice depends on
// one token alone, so on nothing else in the batch.
#pragma once

#include "common/activation.h"
#include "common/base.h"

namespace moe {

inline constexpr int kOutliersInGroup = 3;
inline constexpr int kSpanColumns = 1024;  // of a token's inputs, which share one tolerance

// The thresholds by which groups are chosen.
struct RefinementRule {
  int clip;          // a code counts with at most this magnitude
  float tolerance;   // of the rounding error, relative to the ordinary inputs
  bool shares_span;  // or each group must meet the tolerance by itself
};

// Returns the rule for a layer's inputs. Activations magnify their error, a square most of all.
constexpr RefinementRule rule_for_inputs(const Activation& activation) {
  return {48, activation.kind == ActivationKind::kRelu2 ? 0.0105f : 0.014f, true};
}

// The rule for the inputs of down, which different threads encode. Their tails are heavy by nature, so a tolerance like
// the above would give a third of the groups a second term.
inline constexpr RefinementRule kRuleForActivations{12, 0.09f, false};

// What the choice needs to know of a rounded group.
struct RoundedGroup {
  float scale;
  float ordinary_energy;  // a lower bound on the sum of its squared codes, without the outliers
};

// Describes a group. `clipped_squares` is the sum of the codes' squares, each clipped by the rule.
MOE_INLINE RoundedGroup rounded_group(float scale, int clipped_squares, int clip) {
  const int energy = clipped_squares - kOutliersInGroup * clip * clip;
  return {scale, float(energy > 0 ? energy : 0)};
}

// The error that would stay if one group and all that are no coarser kept a single term, beside the ordinary inputs.
// Both are energies, in units of that group's scale.
struct ErrorBalance {
  float error = 0;
  float inputs = 0;

  MOE_INLINE void add(RoundedGroup other, float scale, int columns) {
    constexpr float kLargestRatio = 1e15f;  // whose square times any energy is finite
    const float ratio = other.scale / scale < kLargestRatio ? other.scale / scale : kLargestRatio;
    if (other.scale <= scale) error += ratio * ratio * (columns / 12.0f);
    inputs += ratio * ratio * other.ordinary_energy;
  }

  MOE_INLINE bool exceeds(float tolerance) const { return error > tolerance * tolerance * inputs; }
};

MOE_INLINE bool needs_refining_by_itself(RoundedGroup group, int columns, float tolerance) {
  return ErrorBalance{columns / 12.0f, group.ordinary_energy}.exceeds(tolerance);
}

}  // namespace moe
