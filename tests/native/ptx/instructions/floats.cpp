// Arithmetic, comparisons and conversions of floats.
#include <limits>

#include "../instruction_set.h"
#include "narrow_floats.h"

namespace ptx {
namespace {

// Without .rn, ptxas may fuse a product with a sum. nvcc writes .rn everywhere when it is given -fmad=false.
void add_float_arithmetic(InstructionSet& set) {
  set.add("add.rn.f32", lanewise([](float a, float b) { return a + b; }));
  set.add("sub.rn.f32", lanewise([](float a, float b) { return a - b; }));
  set.add("mul.rn.f32", lanewise([](float a, float b) { return a * b; }));
  set.add("div.rn.f32", lanewise([](float a, float b) { return a / b; }));
  set.add("fma.rn.f32", lanewise([](float a, float b, float c) { return std::fma(a, b, c); }));
  set.add("rcp.rn.f32", lanewise([](float a) { return 1 / a; }));
  set.add("neg.f32", lanewise([](float a) { return -a; }));
  set.add("abs.f32", lanewise([](float a) { return std::fabs(a); }));
  set.add("min.f32", lanewise([](float a, float b) { return std::fmin(a, b); }));
  set.add("max.f32", lanewise([](float a, float b) { return std::fmax(a, b); }));
}

// Those that end in u also hold if either number is NaN.
void add_float_comparisons(InstructionSet& set) {
  set.add("setp.eq.f32", lanewise([](float a, float b) { return a == b; }));
  set.add("setp.ne.f32", lanewise([](float a, float b) { return a < b || a > b; }));
  set.add("setp.lt.f32", lanewise([](float a, float b) { return a < b; }));
  set.add("setp.le.f32", lanewise([](float a, float b) { return a <= b; }));
  set.add("setp.gt.f32", lanewise([](float a, float b) { return a > b; }));
  set.add("setp.ge.f32", lanewise([](float a, float b) { return a >= b; }));
  set.add("setp.equ.f32", lanewise([](float a, float b) { return !(a < b || a > b); }));
  set.add("setp.neu.f32", lanewise([](float a, float b) { return a != b; }));
  set.add("setp.ltu.f32", lanewise([](float a, float b) { return !(a >= b); }));
  set.add("setp.leu.f32", lanewise([](float a, float b) { return !(a > b); }));
  set.add("setp.gtu.f32", lanewise([](float a, float b) { return !(a <= b); }));
  set.add("setp.geu.f32", lanewise([](float a, float b) { return !(a < b); }));
  set.add("setp.num.f32", lanewise([](float a, float b) { return !std::isunordered(a, b); }));
  set.add("setp.nan.f32", lanewise([](float a, float b) { return std::isunordered(a, b); }));
}

// The sum is rounded to fp64 first, which could break a tie the wrong way unless the addend is zero.
uint32_t fma_of_bf16(uint16_t a, uint16_t b, uint16_t c) {
  return Bf16::round(double{Bf16::widen(a)} * Bf16::widen(b) + Bf16::widen(c));
}

uint32_t fma_of_bf16_pairs(uint32_t a, uint32_t b, uint32_t c) {
  return fma_of_bf16(a >> 16, b >> 16, c >> 16) << 16 | fma_of_bf16(a, b, c);
}

uint32_t widen_e4m3_pair(uint16_t codes) {
  return uint32_t{Half::round(widen_e4m3(codes >> 8))} << 16 | Half::round(widen_e4m3(codes));
}

// Returns the nearest TF32 number, or from a tie the one further from zero.
uint32_t round_to_tf32(float value) {
  if (std::isnan(value)) return result_bits(value) & kTf32Bits;
  return (std::bit_cast<uint32_t>(value) + 0x1000) & kTf32Bits;
}

// Returns a whole number as an integer. It saturates, and NaN gives zero.
int32_t saturated(double whole) {
  using Limits = std::numeric_limits<int32_t>;
  return std::isnan(whole) ? 0 : int32_t(std::clamp<double>(whole, Limits::min(), Limits::max()));
}

void add_float_conversions(InstructionSet& set) {
  set.add("cvt.f32.f16", lanewise([](uint16_t a) { return Half::widen(a); }));
  set.add("cvt.rn.f16.f32", lanewise([](float a) { return Half::round(a); }));
  set.add("cvt.rna.tf32.f32", lanewise([](float a) { return round_to_tf32(a); }));
  set.add("cvt.rn.f16x2.e4m3x2", lanewise([](uint16_t a) { return widen_e4m3_pair(a); }));
  set.add("cvt.rni.f32.f32", lanewise([](float a) { return std::nearbyint(a); }));
  set.add("cvt.rni.s32.f32", lanewise([](float a) { return saturated(std::nearbyint(a)); }));
  set.add("cvt.rzi.s32.f32", lanewise([](float a) { return saturated(std::trunc(a)); }));
  set.add("cvt.rn.f32.s16", lanewise([](int16_t a) { return float(a); }));
  set.add("cvt.rn.f32.u16", lanewise([](uint16_t a) { return float(a); }));
  set.add("cvt.rn.f32.s32", lanewise([](int32_t a) { return float(a); }));
  set.add("cvt.rn.f32.u32", lanewise([](uint32_t a) { return float(a); }));
}

}  // namespace

void add_floats(InstructionSet& set) {
  add_float_arithmetic(set);
  add_float_comparisons(set);
  add_float_conversions(set);
  set.add("fma.rn.bf16x2", lanewise([](uint32_t a, uint32_t b, uint32_t c) { return fma_of_bf16_pairs(a, b, c); }));
}

}  // namespace ptx
