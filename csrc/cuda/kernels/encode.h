#pragma once

#include <cfloat>

#include "cuda/kernels/arguments.h"
#include "cuda/kernels/instructions.h"
#include "cuda/kernels/launch.h"

namespace moe::gpu {

inline constexpr int kStripVectors = kStepColumns / kLanes;

// Eight neighbouring threads encode one step, four columns each. The whole warp must call it, `wanted` or not.
MOE_DEVICE void encode_step(const Inputs& inputs, int row, int step, F32 values, bool wanted) {
  const int quad = threadIdx.x % kStripVectors;
  uint8_t* out = inputs.row(row) + step * inputs.step_bytes();
  if (inputs.encoding == Encoding::kFloats) {
    if (wanted) reinterpret_cast<F32*>(out)[quad] = values;
    return;
  }
  const int sharing_a_scale = inputs.encoding == Encoding::kBytesBy16 ? kStripVectors / 2 : kStripVectors;
  for (int term = 0; term < inputs.terms; ++term) {
    // Compared as integers, a NaN is the largest, and so gets into the scale.
    const I32 sizes = (I32)magnitude(values);
    int32_t peak = max(max(sizes[0], sizes[1]), max(sizes[2], sizes[3]));
    for (int other = 1; other < sharing_a_scale; other *= 2) peak = max(peak, __shfl_xor_sync(kWholeWarp, peak, other));
    const float scale = same_bits<float>(peak) / 127;
    const F32 rounded = values * (scale >= FLT_MIN ? 1 / scale : 0) + kRounder;
    const U32 bytes = (U32)rounded & 255;
    const uint32_t word = bytes[0] | bytes[1] << 8 | bytes[2] << 16 | bytes[3] << 24;
    int32_t sum = dot_bytes(0x01010101, word, 0);
    for (int other = 1; other < kStripVectors / 2; other *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, other);
    values = multiply_add(rounded - kRounder, splat(-scale), values);
    if (!wanted) continue;
    ByteStep& encoded = reinterpret_cast<ByteStep*>(out)[term];
    encoded.quads[quad] = word;
    if (quad % 4) continue;
    encoded.scales[quad / 4] = scale;
    encoded.sums[quad / 4] = sum;
  }
}

}  // namespace moe::gpu
