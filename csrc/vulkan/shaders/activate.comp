// Turns the rows of up into those of the hidden layer. The source is gate. See common/activation_functions.h.
#version 450
#include "pass.glsl"

const uint kSilu = 0;
const uint kGelu = 1;
const uint kGeluTanh = 2;
const uint kSwigluOai = 3;
const uint kSitu = 4;
const uint kRelu2 = 5;
const uint kSwigluStep = 6;

layout(push_constant) uniform Arguments {
  uint intermediate, kind;
  float first, second;
};

// Unlike min and max, these keep a NaN.
vec4 at_most(vec4 x, float limit) { return mix(x, vec4(limit), greaterThan(x, vec4(limit))); }
vec4 at_least(vec4 x, float limit) { return mix(x, vec4(limit), lessThan(x, vec4(limit))); }
vec4 within(vec4 x, float limit) { return at_least(at_most(x, limit), -limit); }

vec4 sigmoid(vec4 x) {
  const vec4 small = exp(-abs(x));
  return mix(vec4(1), small, lessThan(x, vec4(0))) / (1 + small);
}

// The built-in one may overflow, and cancels near zero.
vec4 safe_tanh(vec4 x) {
  const vec4 series = x * (1 + x * x * (-1.0 / 3 + x * x * (2.0 / 15)));
  return mix(2 * sigmoid(2 * x) - 1, series, lessThan(abs(x), vec4(0.125)));
}

// Abramowitz and Stegun's formula 7.1.26.
vec4 normal_cdf(vec4 x) {
  const vec4 t = 1 / (1 + 0.3275911 * 0.70710678 * abs(x));
  const vec4 series = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
  const vec4 tail = 0.5 * t * series * exp(-0.5 * x * x);
  return mix(1 - tail, tail, lessThan(x, vec4(0)));
}

vec4 activate(vec4 gate, vec4 up) {
  switch (kind) {
    case kSilu:  // limit
      gate = at_most(gate, first);
      return gate * sigmoid(gate) * within(up, first);
    case kGelu:
      return gate * normal_cdf(gate) * up;
    case kGeluTanh:
      return gate * sigmoid(1.59576912 * gate * (1 + 0.044715 * gate * gate)) * up;
    case kSwigluOai:  // alpha, limit
      gate = at_most(gate, second);
      return gate * sigmoid(first * gate) * (within(up, second) + 1);
    case kSitu:  // beta, linear beta
      return first * safe_tanh(gate / first) * sigmoid(gate) * (second * safe_tanh(up / second));
    case kRelu2:
      return at_least(up, 0) * at_least(up, 0);
    case kSwigluStep:  // limit
      return at_most(gate * sigmoid(gate), first) * within(up, first);
  }
  return uintBitsToFloat(uvec4(kNan));
}

void main() {
  const uint vector = gl_GlobalInvocationID.x;
  const uint index = gl_WorkGroupID.y * vectors_of(intermediate) + vector;
  if (vector >= vectors_of(intermediate)) return;
  const vec4 hidden = activate(uintBitsToFloat(source[index]), uintBitsToFloat(target[index]));
  const bvec4 exists = lessThan(4 * vector + uvec4(0, 1, 2, 3), uvec4(intermediate));
  target[index] = floatBitsToUint(mix(vec4(0), hidden, exists));
}
