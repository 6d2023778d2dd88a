// One step of an integer codec, times inputs that are bytes.
#pragma once

#include "cuda/kernels/strip.h"

namespace moe::gpu {

template <class Codec>
class IntegerStep {
  static constexpr int kGroups = kStepColumns / Codec::kCodes.group, kZero = Codec::kCodes.zero;
  static constexpr bool kHasOffset = Codec::kCodes.offset;

  // The last 16 bytes of a ByteStep.
  struct Summary {
    I32 words;

    MOE_DEVICE float scale(int group) const { return same_bits<float>(words[group]); }
    MOE_DEVICE int sum(int group) const { return kGroups == 2 ? words[2 + group] : words[2] + words[3]; }
    // Sums start from this, so that they end as the bits of kRounder plus the result, which spares a conversion.
    MOE_DEVICE int start(int group) const { return same_bits<int32_t>(kRounder) - kZero * sum(group); }
  };

  static MOE_DEVICE Summary summary_of(const uint8_t* input) { return {load<I32>(input + offsetof(ByteStep, scales))}; }

 public:
  using Cursor = gpu::Cursor<Codec>;
  static constexpr Encoding kEncoding = kGroups == 2 ? Encoding::kBytesBy16 : Encoding::kBytesBy32;

  MOE_DEVICE IntegerStep(Block block, int step) : block_(block), step_(step) {
    MOE_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      scales_[group] = Codec::scale(block, step, group);
      if constexpr (kHasOffset) offsets_[group] = Codec::offset(block, step, group);
    }
  }

  // This thread's rows times one input.
  MOE_DEVICE void add_product(const uint8_t* input, int terms, F32& total) const {
    U32 codes[8];
    MOE_UNROLL
    for (int quad = 0; quad < 8; ++quad) codes[quad] = Codec::codes(block_, step_, quad);
    const auto add_term = [&](const uint8_t* term) {
      const U32 quads[2] = {load<U32>(term), load<U32>(term + sizeof(U32))};
      const Summary summary = summary_of(term);
      MOE_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        I32 dot = I32{} + summary.start(group);
        MOE_UNROLL
        for (int quad = 8 / kGroups * group; quad < 8 / kGroups * (group + 1); ++quad) {
          dot = each_lane([&](int lane) { return dot_bytes(codes[quad][lane], quads[quad / 4][quad % 4], dot[lane]); });
        }
        add_group(group, dot, summary, total);
      }
    };
    add_term(input);
    if (terms == 2) add_term(input + sizeof(ByteStep));
  }

  // What a lane needs of the step for the tensor cores. Its four rows are its two of each of two products.
  struct Fragment {
    U32 low, high;
  };

  MOE_DEVICE Fragment fragment(int quad) const {
    return {Codec::codes(block_, step_, quad), Codec::codes(block_, step_, quad + 4)};
  }

  // The warp's strip times eight inputs, `stride` bytes apart.
  MOE_DEVICE void add_products(const Fragment& codes, const uint8_t* inputs, int stride, int terms,
                               F32 (&totals)[2]) const {
    const int lane = threadIdx.x % kWarp;
    const auto add_term = [&](const uint8_t* term) {
      const uint8_t *own = term + lane / 4 * stride + lane % 4 * 4, *pair = term + lane % 4 * 2 * stride;
      const uint32_t quads[2] = {load<uint32_t>(own), load<uint32_t>(own + 16)};
      const Summary summaries[2] = {summary_of(pair), summary_of(pair + stride)};
      MOE_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        const int first = summaries[0].start(group), second = summaries[1].start(group);
        int32_t dots[2][4] = {{first, second, first, second}, {first, second, first, second}};
        MOE_UNROLL
        for (int row = 0; row < kLanes; row += 2) {
          if constexpr (kGroups == 1) {
            multiply_bytes_k32({codes.low[row], codes.low[row + 1], codes.high[row], codes.high[row + 1]}, quads,
                               dots[row / 2]);
          } else {
            const U32 half = group ? codes.high : codes.low;
            multiply_bytes_k16({half[row], half[row + 1]}, quads[group], dots[row / 2]);
          }
        }
        add_group(group, {dots[0][0], dots[0][2], dots[1][0], dots[1][2]}, summaries[0], totals[0]);
        add_group(group, {dots[0][1], dots[0][3], dots[1][1], dots[1][3]}, summaries[1], totals[1]);
      }
    };
    add_term(inputs);
    if (terms == 2) add_term(inputs + sizeof(ByteStep));
  }

 private:
  MOE_DEVICE void add_group(int group, I32 dot, Summary input, F32& total) const {
    total = multiply_add((F32)dot - kRounder, scales_[group] * input.scale(group), total);
    if constexpr (kHasOffset)
      total = multiply_add(offsets_[group], splat(input.scale(group) * input.sum(group)), total);
  }

  Block block_;
  int step_;
  F32 scales_[kGroups], offsets_[kGroups];
};

}  // namespace moe::gpu
