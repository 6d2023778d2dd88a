// Multiplies one step of an integer codec by inputs that are bytes.
#pragma once

#include "cuda/kernels/product/strip.h"

namespace moe {
struct Nvfp4;
}

namespace moe::gpu {

// Turns integer sums into floats, the same way in every kernel.
template <class Codec>
class StepScales {
  static constexpr bool kHasOffset = Codec::kCodes.offset;

 public:
  static constexpr int kGroups = kStepColumns / Codec::kCodes.group;
  static constexpr Encoding kEncoding = kGroups == 2 ? Encoding::kBytesBy16 : Encoding::kBytesBy32;

  // The scales and sums of an input's step, which are the last 16 bytes of a ByteStep.
  class Summary {
   public:
    explicit MOE_DEVICE Summary(const uint8_t* input) : words_(load<I32>(input + offsetof(ByteStep, whole))) {}

    MOE_DEVICE float scale(int group) const { return same_bits<float>(words_[group]); }
    MOE_DEVICE float bias(int group) const {
      return kGroups == 2 ? scale(group) * -kRounder : same_bits<float>(words_[1]);
    }
    MOE_DEVICE float scaled_sum(int group) const {
      return kGroups == 2 ? scale(group) * sum(group) : same_bits<float>(words_[2]);
    }
    // Returns the value that a sum of unsigned codes starts from.
    MOE_DEVICE int start(int group) const { return same_bits<int32_t>(kRounder) - Codec::kCodes.zero * sum(group); }

   private:
    MOE_DEVICE int sum(int group) const { return words_[kGroups == 2 ? 2 + group : 3]; }

    I32 words_;
  };

  MOE_DEVICE StepScales(Block block, int step) {
    MOE_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      if constexpr (std::is_same_v<Codec, Nvfp4> && kArchitecture >= 89) {
        const uint32_t four = load<uint32_t>(block.field(group, 1));
        scales_[group] = 0.5f * each_lane([&](int row) { return e4m3_at(four, row); });
      } else {
        scales_[group] = Codec::scale(block, step, group);
      }
      if constexpr (kHasOffset) offsets_[group] = Codec::offset(block, step, group);
    }
  }

  // Adds a group's scaled dot product to `total`.
  // `dot` has the bits of kRounder plus the sum, which spares a conversion. The bias takes kRounder away again.
  MOE_DEVICE void add(int group, I32 dot, const Summary& input, F32& total) const {
    const F32 scaled = multiply_add((F32)dot, splat(input.scale(group)), splat(input.bias(group)));
    total = multiply_add(scaled, scales_[group], total);
    if constexpr (kHasOffset) total = multiply_add(offsets_[group], splat(input.scaled_sum(group)), total);
  }

 private:
  F32 scales_[kGroups], offsets_[kGroups];
};

// One step of an integer codec's weights, for the plain kernel and that for a few tokens.
template <class Codec>
class IntegerStep {
  using Scales = StepScales<Codec>;
  using Summary = typename Scales::Summary;
  static constexpr int kGroups = Scales::kGroups;

 public:
  using Cursor = gpu::Cursor<Codec>;
  static constexpr Encoding kEncoding = Scales::kEncoding;

  // What is the same in every step: the first four magnitudes of E2M1, doubled.
  struct Lane {
    uint32_t magnitudes = E2m1Codec<Codec> ? in_register(0x03020100) : 0;
  };

  MOE_DEVICE IntegerStep(Block block, int step) : block_(block), step_(step), scales_(block, step) {}

  // Adds this thread's rows times one input to `total`.
  MOE_DEVICE void add_product(const Lane& lane, const uint8_t* input, F32& total) const {
    U32 codes[8];
    decode(lane, codes);
    add_decoded(codes, input, total);
  }

  // Does the same for `count` inputs, `stride` bytes apart, and decodes the weights only once.
  template <int kMost>
  MOE_DEVICE void add_to_each(const Lane& lane, const uint8_t* inputs, int stride, int count,
                              F32 (&totals)[kMost]) const {
    U32 codes[8];
    decode(lane, codes);
    MOE_UNROLL
    for (int index = 0; index < kMost; ++index) {
      if (index && index >= count) break;
      add_decoded(codes, inputs + index * stride, totals[index]);
    }
  }

  // What a lane needs of the step for the tensor cores. Its four rows are its two of each of two products.
  struct Fragment {
    U32 low, high;
  };

  MOE_DEVICE Fragment fragment(int quad) const {
    return {Codec::codes(block_, step_, quad), Codec::codes(block_, step_, quad + 4)};
  }

  // Adds the warp's strip times eight inputs, `stride` bytes apart, to `totals`.
  MOE_DEVICE void add_products(const Fragment& codes, const uint8_t* inputs, int stride, int, F32 (&totals)[2]) const {
    const int lane = threadIdx.x % kWarp;
    const auto add_term = [&](const uint8_t* term) {
      const uint8_t* lane_inputs = term + lane / 4 * stride + lane % 4 * 4;
      const uint8_t* pair = term + lane % 4 * 2 * stride;
      const uint32_t quads[2] = {load<uint32_t>(lane_inputs), load<uint32_t>(lane_inputs + 16)};
      const Summary summaries[2] = {Summary(pair), Summary(pair + stride)};
      MOE_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        const int first = summaries[0].start(group);
        const int second = summaries[1].start(group);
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
        scales_.add(group, {dots[0][0], dots[0][2], dots[1][0], dots[1][2]}, summaries[0], totals[0]);
        scales_.add(group, {dots[0][1], dots[0][3], dots[1][1], dots[1][3]}, summaries[1], totals[1]);
      }
    };
    add_term(inputs);
    if (__ballot_sync(kWholeWarp, has_second_term(inputs + lane / 4 * stride))) add_term(inputs + sizeof(ByteStep));
  }

 private:
  MOE_DEVICE void decode(const Lane& lane, U32 (&codes)[8]) const {
    MOE_UNROLL
    for (int quad = 0; quad < 8; ++quad) codes[quad] = codes_in_any_order(lane, quad);
  }

  MOE_DEVICE void add_decoded(const U32 (&codes)[8], const uint8_t* input, F32& total) const {
    const auto add_term = [&](const uint8_t* term) {
      const U32 quads[2] = {load<U32>(term), load<U32>(term + sizeof(U32))};
      const Summary summary(term);
      MOE_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        I32 dot = I32{} + summary.start(group);
        MOE_UNROLL
        for (int quad = 8 / kGroups * group; quad < 8 / kGroups * (group + 1); ++quad) {
          const uint32_t values = in_that_order(quads, quad);
          dot = each_lane([&](int row) { return dot_bytes(codes[quad][row], values, dot[row]); });
        }
        scales_.add(group, dot, summary, total);
      }
    };
    add_term(input);
    if (has_second_term(input)) add_term(input + sizeof(ByteStep));
  }

  // Returns four codes of each row, in the order of columns that is cheapest to decode.
  // E2M1 nibbles are looked up as they lie, with two quads interleaved. It is cheaper to interleave the inputs too.
  // A permute gives the magnitudes of the positive numbers, and zero for the others.
  MOE_DEVICE U32 codes_in_any_order(const Lane& lane, int index) const {
    if constexpr (E2m1Codec<Codec>) {
      const U32 nibbles = Codec::e2m1(block_, step_).u32(index / 2 * 4) >> index % 2 * 16;
      const U32 negated = nibbles ^ 0x8888;
      const auto positive = [&](uint32_t four) { return permute_or_spread_sign(lane.magnitudes, 0x0c080604, four); };
      return each_lane([&](int row) { return positive(nibbles[row]) - positive(negated[row]) + 0x0c0c0c0c; });
    } else {
      return Codec::codes(block_, step_, index);
    }
  }

  // Returns the four inputs that belong to those codes.
  static MOE_DEVICE uint32_t in_that_order(const U32 (&quads)[2], int index) {
    if constexpr (E2m1Codec<Codec>) {
      constexpr int kApart = Codec::kQuadsApart;
      const int low = index / 2 / kApart * 2 * kApart + index / 2 % kApart;
      const int high = low + kApart;
      return __byte_perm(quads[low / 4][low % 4], quads[high / 4][high % 4], index % 2 ? 0x7362 : 0x5140);
    } else {
      return quads[index / 4][index % 4];
    }
  }

  Block block_;
  int step_;
  Scales scales_;
};

}  // namespace moe::gpu
