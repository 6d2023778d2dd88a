// Rounds fp32 inputs to the form that a codec's kernels multiply: see Inputs in arguments.h.
#pragma once

#include <cfloat>

#include "common/refinement.h"
#include "cuda/kernels/arguments.h"
#include "cuda/kernels/instructions.h"
#include "cuda/kernels/launch.h"

namespace moe::gpu {

inline constexpr int kStripVectors = kStepColumns / kLanes;

// Returns the nearest bf16, as the bits of an fp32.
MOE_DEVICE uint32_t round_to_bf16(float value) {
  const uint32_t bits = same_bits<uint32_t>(value);
  return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000 : 0x7fc00000;
}

// Writes one term in bf16, and leaves in `values` what rounding lost.
MOE_DEVICE void encode_pairs(PairStep& encoded, F32& values, bool wanted) {
  const int quad = threadIdx.x % kStripVectors;
  const U32 rounded = each_lane([&](int lane) { return round_to_bf16(values[lane]); });
  if (wanted) {
    encoded.pairs[quad % 2 * 8 + quad / 2] = rounded[0] >> 16 | rounded[1];
    encoded.pairs[quad % 2 * 8 + quad / 2 + 4] = rounded[2] >> 16 | rounded[3];
  }
  values = values - as_float(rounded);
}

// Writes one term as bytes, and leaves in `values` what rounding lost.
// Returns this thread's group, with its codes clipped to `clip`.
MOE_DEVICE RoundedGroup encode_bytes(ByteStep& encoded, bool in_halves, int clip, F32& values, bool wanted) {
  const int quad = threadIdx.x % kStripVectors;
  const int sharing_a_scale = in_halves ? kStripVectors / 2 : kStripVectors;
  // Compared as integers, a NaN is the largest, and so gets into the scale.
  const I32 sizes = (I32)magnitude(values);
  int32_t peak = max(max(sizes[0], sizes[1]), max(sizes[2], sizes[3]));
  for (int other = 1; other < sharing_a_scale; other *= 2) peak = max(peak, __shfl_xor_sync(kWholeWarp, peak, other));
  const float scale = same_bits<float>(same_bits<uint32_t>(same_bits<float>(peak) / 127) & ~3u);
  const F32 rounded = values * (scale >= FLT_MIN ? 1 / scale : 0) + kRounder;
  const U32 bytes = (U32)rounded & 255;
  const uint32_t word = bytes[0] | bytes[1] << 8 | bytes[2] << 16 | bytes[3] << 24;
  const I32 levels = each_lane([&](int lane) { return min(abs(int8_t(bytes[lane])), clip); });
  const I32 squares = levels * levels;
  constexpr int kSquareBits = 18;  // one word carries two sums through the shuffles
  int32_t both =
      dot_bytes(0x01010101, word, 0) * (1 << kSquareBits) + squares[0] + squares[1] + squares[2] + squares[3];
  for (int other = 1; other < sharing_a_scale; other *= 2) both += __shfl_xor_sync(kWholeWarp, both, other);
  const int32_t sum = both >> kSquareBits;
  if (wanted) {
    encoded.quads[quad] = word;
    if (!in_halves && quad == 0) encoded.whole = {scale, scale * -kRounder, scale * sum, sum};
    if (in_halves && quad % 4 == 0) {
      encoded.halves.scales[quad / 4] = scale;
      encoded.halves.sums[quad / 4] = sum;
    }
  }
  values = multiply_add(rounded - kRounder, splat(-scale), values);
  return rounded_group(scale >= FLT_MIN ? scale : 0, both & ((1 << kSquareBits) - 1), clip);
}

// Decides from a group alone whether it needs a second term. Like ChoiceBySpan, it takes a thread's group and the
// number of threads that share it.
struct ChoiceByGroup {
  MOE_DEVICE int clip() const {
    constexpr int kClip = kRuleForActivations.clip;
    return kClip;
  }
  MOE_DEVICE bool needs_refining(RoundedGroup group, int threads) const {
    constexpr float kTolerance = kRuleForActivations.tolerance;
    return group.scale > 0 && needs_refining_by_itself(group, threads * kLanes, kTolerance);
  }
};

// Decides whether a group needs a second term by comparing it with the rest of its span. A block encodes one span, and
// all of its threads must call `needs_refining`.
struct ChoiceBySpan {
  static constexpr int kThreads = kSpanColumns / kLanes;
  static constexpr size_t kSharedBytes = kSpanColumns / 16 * sizeof(RoundedGroup);

  RefinementRule rule;

  MOE_DEVICE int clip() const { return rule.clip; }
  MOE_DEVICE bool needs_refining(RoundedGroup group, int threads) const {
    RoundedGroup* groups = static_cast<RoundedGroup*>(shared_memory());
    if (threadIdx.x % threads == 0) groups[threadIdx.x / threads] = group;
    __syncthreads();
    ErrorBalance balance;
    for (int index = threadIdx.x % threads; index < kThreads / threads; index += threads)
      balance.add(groups[index], group.scale, threads * kLanes);
    const auto from_other = [](float value, int other) {
      return same_bits<float>(__shfl_xor_sync(kWholeWarp, same_bits<int>(value), other));
    };
    for (int other = 1; other < threads; other *= 2) {
      balance.error += from_other(balance.error, other);
      balance.inputs += from_other(balance.inputs, other);
    }
    return group.scale > 0 && balance.exceeds(rule.tolerance);
  }
};

// Encodes one step, with eight neighbouring threads that take four columns each. The whole warp must call it, and only
// threads that are `wanted` write.
template <class Choice>
MOE_DEVICE void encode_step(const Inputs& inputs, const Choice& choice, int row, int step, F32 values, bool wanted) {
  uint8_t* out = inputs.row(row) + step * inputs.step_bytes();
  if (inputs.encoding == Encoding::kFloats) {
    if (wanted) reinterpret_cast<F32*>(out)[threadIdx.x % kStripVectors] = values;
    return;
  }
  if (inputs.encoding == Encoding::kPairs) {
    for (int term = 0; term < inputs.terms(); ++term)
      encode_pairs(reinterpret_cast<PairStep*>(out)[term], values, wanted);
    return;
  }
  ByteStep* terms = reinterpret_cast<ByteStep*>(out);
  const bool in_halves = inputs.encoding == Encoding::kBytesBy16;
  const RoundedGroup group = encode_bytes(terms[0], in_halves, choice.clip(), values, wanted);
  const int threads = in_halves ? kStripVectors / 2 : kStripVectors;
  const unsigned votes = __ballot_sync(kWholeWarp, inputs.is_precise || choice.needs_refining(group, threads));
  const bool has_second = votes >> threadIdx.x % kWarp / kStripVectors * kStripVectors & 0xff;
  if (votes) encode_bytes(terms[1], in_halves, 0, values, wanted && has_second);
  if (wanted && !has_second && threadIdx.x % kStripVectors == 0) terms[1].whole = {};
}

// Returns whether a step of bytes has a second term.
MOE_DEVICE bool has_second_term(const uint8_t* step) {
  const uint2 scales = load<uint2>(step + sizeof(ByteStep) + offsetof(ByteStep, whole));
  return scales.x | scales.y;
}

}  // namespace moe::gpu
