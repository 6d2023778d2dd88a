// What every kind of vector can do alike. cpu/isa/vectors.h and cuda/kernels/product/lanes.h include it, once they have
// defined the vector types, `splat`, `select` and `to_float`.
#pragma once

namespace moe {

inline constexpr int kVectorsPerTile = kTileRows / kLanes;

// Adding this rounds a float below 2^22 to the nearest integer, which is then in the low bits of the sum.
inline constexpr float kRounder = 0x1.8p23f;

MOE_INLINE F32 as_float(U32 bits) { return (F32)bits; }
MOE_INLINE F32 to_float(U32 below_2_31) { return to_float((I32)below_2_31); }
MOE_INLINE I32 larger(I32 a, I32 b) { return select(a > b, a, b); }
MOE_INLINE F32 magnitude(F32 value) { return as_float((U32)value & 0x7fffffff); }

// These two limit a value from one side. A NaN stays NaN.
MOE_INLINE F32 at_most(F32 value, float limit) { return select(value > limit, splat(limit), value); }
MOE_INLINE F32 at_least(F32 value, float limit) { return select(value < limit, splat(limit), value); }

}  // namespace moe
