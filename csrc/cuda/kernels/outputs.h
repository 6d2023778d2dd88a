// Rounds fp32 results to the caller's type.
#pragma once

#include "cuda/kernels/encode.h"

namespace moe::gpu {

// Returns the bits of the nearest bf16 or fp16.
MOE_DEVICE uint32_t in_16_bits(Dtype type, float value) {
  const uint16_t bf16 = round_to_bf16(value) >> 16;
  return type == Dtype::kBF16 ? bf16 : __half_as_ushort(__float2half_rn(value));
}

MOE_DEVICE void store_as(Dtype type, uint8_t* out, int64_t index, float value) {
  if (type == Dtype::kF32) {
    reinterpret_cast<float*>(out)[index] = value;
  } else {
    reinterpret_cast<uint16_t*>(out)[index] = in_16_bits(type, value);
  }
}

}  // namespace moe::gpu
