// The tier for Cascade Lake, Zen 4 and later.
#pragma once

#include "cpu/isa/x86_512.h"

namespace moe {

// Returns `sum` plus the dot product of each lane's four unsigned codes and four signed inputs.
MOE_INLINE U32 add_quads(U32 sum, U32 codes, U32 inputs) {
  return (U32)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)inputs);
}

#ifdef __AVX512VNNI__  // which an emulated build lacks
// Does the same with four inputs in memory, which serve every lane. GCC would spend an instruction on the broadcast,
// which is worth it only if several vectors share it.
#define MOE_QUADS_FROM_MEMORY
MOE_INLINE U32 add_quads_at(U32 sum, U32 codes, const int8_t* inputs) {
  asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(codes), "m"(*reinterpret_cast<const int8_t (*)[4]>(inputs)));
  return sum;
}
#endif

}  // namespace moe

#include "cpu/isa/quad_dot.h"
