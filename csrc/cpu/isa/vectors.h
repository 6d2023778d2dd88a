// The vector types of a tier that has set kLanes, and the operations on them that need no intrinsics.
#pragma once

#include "formats/layout.h"

#ifndef MOE_UNROLL
#define MOE_UNROLL _Pragma("GCC unroll 32")
#define MOE_ROLLED _Pragma("GCC unroll 1")
#endif

namespace moe {

using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));
using U16 = uint16_t __attribute__((vector_size(4 * kLanes)));  // two to a lane
using U8 = uint8_t __attribute__((vector_size(4 * kLanes)));    // four to a lane

// Returns the value in every lane.
MOE_INLINE F32 splat(float value) { return value - F32{}; }
MOE_INLINE F32 to_float(I32 value) { return __builtin_convertvector(value, F32); }

template <class Vector>
MOE_INLINE Vector select(I32 mask, Vector if_set, Vector otherwise) {
  return mask ? if_set : otherwise;
}

// Chooses each byte by the top bit of the same byte of `mask`.
MOE_INLINE U32 choose_bytes(U32 mask, U32 if_set, U32 otherwise) {
  using I8 = int8_t __attribute__((vector_size(4 * kLanes)));
  return (U32)((I8)mask < 0 ? (I8)if_set : (I8)otherwise);
}

// Makes the compiler forget what it knows of a value, at no cost.
template <class Vector>
MOE_INLINE void hide_from_optimizer(Vector& value) {
#if defined(__AVX512F__)
  asm volatile("" : "+v"(value));
#elif defined(__x86_64__)
  if constexpr (sizeof value <= 32) asm volatile("" : "+v"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#else
  asm volatile("" : "+m"(value));
#endif
}

}  // namespace moe

#include "common/vector_helpers.h"
