// The activations, each a function of the gate and up projections, on the vectors of a tier or a device.
#pragma once

#include "common/activation.h"

namespace moe {

template <class... Rest>
MOE_INLINE F32 polynomial(F32 x, float constant, Rest... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(constant);
  } else {
    return multiply_add(polynomial(x, higher...), x, splat(constant));
  }
}

// e^x for x <= 0, as 2^n * e^r with |r| <= ln(2) / 2. Zero where the result would be subnormal.
MOE_INLINE F32 exp_of_negative(F32 x) {
  const F32 rounded = x * 1.44269504f + kRounder;
  const F32 n = rounded - kRounder;
  const F32 r = (x - n * 0x1.62e4p-1f) - n * 0x1.7f7d1cp-20f;  // ln(2) in two parts, the first exact when multiplied
  const F32 power = as_float(((U32)rounded + 127) << 23);
  const F32 result = polynomial(r, 1.0f, 1.0f, 1.0f / 2, 1.0f / 6, 1.0f / 24, 1.0f / 120, 1.0f / 720) * power;
  return select(x < -87.0f, F32{}, result);
}

MOE_INLINE F32 sigmoid(F32 x) {
  const F32 small = exp_of_negative(-magnitude(x));
  return select(x < 0.0f, small, splat(1)) / (1.0f + small);
}

MOE_INLINE F32 tanh(F32 x) {
  // Near zero the subtraction would cancel.
  return select(magnitude(x) < 0.125f, x * polynomial(x * x, 1.0f, -1.0f / 3, 2.0f / 15),
                2.0f * sigmoid(2.0f * x) - 1.0f);
}

// Abramowitz and Stegun's formula 7.1.26, whose absolute error is below 1e-7.
MOE_INLINE F32 normal_cdf(F32 x) {
  const F32 t = 1.0f / (1.0f + 0.3275911f * 0.70710678f * magnitude(x));
  const F32 tail = 0.5f * t * polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f) *
                   exp_of_negative(-0.5f * x * x);
  return select(x < 0.0f, tail, 1.0f - tail);
}

MOE_INLINE F32 clamp(F32 x, float limit) { return at_least(at_most(x, limit), -limit); }

MOE_INLINE F32 activate(const Activation& activation, F32 gate, F32 up) {
  const auto [first, second] = activation.parameters;
  switch (activation.kind) {
    case ActivationKind::kSilu:  // limit
      gate = at_most(gate, first);
      return gate * sigmoid(gate) * clamp(up, first);
    case ActivationKind::kGelu:
      return gate * normal_cdf(gate) * up;
    case ActivationKind::kGeluTanh:
      return gate * sigmoid(1.59576912f * gate * polynomial(gate * gate, 1.0f, 0.044715f)) * up;
    case ActivationKind::kSwigluOai:  // alpha, limit
      gate = at_most(gate, second);
      return gate * sigmoid(first * gate) * (clamp(up, second) + 1.0f);
    case ActivationKind::kSitu:  // beta, linear beta
      return first * tanh(gate / first) * sigmoid(gate) * (second * tanh(up / second));
    case ActivationKind::kRelu2:
      return at_least(up, 0) * at_least(up, 0);
    case ActivationKind::kSwigluStep:  // limit
      return at_most(gate * sigmoid(gate), first) * clamp(up, first);
  }
  return as_float(~U32{});
}

}  // namespace moe
