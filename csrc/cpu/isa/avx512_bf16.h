// The tier for Zen 4 and later. On Intel's cores, the bf16 dot product is slower than fp32.
#pragma once

#include "cpu/isa/x86_512_bf16.h"

#define MOE_BF16_DOT
#define MOE_STREAMING_LOCALITY 0
#define MOE_ONE_STREAM  // of integer codes, which Zen reads faster than two

namespace moe {

// Returns `sum` plus the dot product of each lane's two weights and two inputs. It takes subnormal numbers as zero.
MOE_INLINE F32 add_bf16_pairs(F32 sum, U32 weights, U32 inputs) {
  return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)inputs);
}

}  // namespace moe
