// The library of what a tier does whatever the format. The build includes the tier's header before this file.
#include "common/activation_functions.h"
#include "cpu/kernel_tables.h"
#include "cpu/kernels/conversions.h"
#include "cpu/kernels/limits.h"
#include "cpu/kernels/quantize.h"

namespace moe {
namespace {

MOE_INLINE F32 value_at(const Projected& projected, int column) {
  F32 sum = load<F32>(projected.sums + column);
  for (int term = 1; term < projected.terms; ++term)
    sum += load<F32>(projected.sums + term * projected.stride + column);
  sum *= projected.factor;
  return projected.bias ? sum + load<F32>(projected.bias + column) : sum;
}

void activate_row(const Activation& activation, const Projected& gate, const Projected& up, int count, float* out) {
  for (int column = 0; column < count; column += kLanes) {
    store(out + column, activate(activation, value_at(gate, column), value_at(up, column)));
  }
}

void accumulate_row(const Projected& projected, float weight, int count, float* total) {
  for (int column = 0; column < count; column += kLanes) {
    store(total + column, multiply_add(value_at(projected, column), splat(weight), load<F32>(total + column)));
  }
}

}  // namespace

MOE_EXPORT const TierKernels moe_kernels{
    .to_floats = to_floats,
    .from_floats = from_floats,
    .activate = activate_row,
    .accumulate = accumulate_row,
    .quantize = quantize,
    .read_memory = read_memory,
    .multiply_in_registers = multiply_in_registers,
};

}  // namespace moe
