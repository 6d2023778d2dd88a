// A step of a warp's strip, decoded into the tensor cores' registers. A lane's four rows are its two of each of two
// products. `add_two_products` multiplies it by one term of 16 inputs in shared memory, which are `kStride` bytes
// apart.
#pragma once

#include "cuda/kernels/product/float_steps.h"
#include "cuda/kernels/product/integer_steps.h"

namespace moe::gpu {

// A step of an integer codec. Its codes are made signed, so that every sum starts from the same constant.
template <class Codec>
class SignedStep {
  using Scales = StepScales<Codec>;
  static constexpr int kZero = Codec::kCodes.zero;
  static_assert(kZero <= 128 && Codec::kCodes.max - kZero < 128);

 public:
  using Cursor = gpu::Cursor<Codec>;
  static constexpr Encoding kEncoding = Scales::kEncoding;
  static constexpr int kRoundBytes = 2 * sizeof(ByteStep);

  // What is the same in every step.
  struct Lane {
    int quad, matrix_row, summaries;
    int32_t starts[4];

    explicit MOE_DEVICE Lane(int stride) {
      const int lane = threadIdx.x % kWarp;
      quad = lane % 4;
      matrix_row = in_register((lane / 16 * 8 + lane % 8) * stride + lane / 8 % 2 * sizeof(U32));
      summaries = in_register(quad * 2 * stride);
      MOE_UNROLL
      for (int index = 0; index < 4; ++index)  // which must not share a register
        starts[index] = in_register(same_bits<int32_t>(kRounder) + index) - index;
    }
  };

  MOE_DEVICE SignedStep(const Lane& lane, Block block, int step) : scales_(block, step) {
    MOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const U32 codes = Codec::codes(block, step, lane.quad + 4 * half);
      codes_[half] = kZero ? (codes + 0x01010101u * (128 - kZero)) ^ 0x80808080 : codes;
    }
  }

  template <int kStride>
  MOE_DEVICE void add_two_products(const Lane& lane, const uint8_t* inputs, F32 (*totals)[2]) const {
    uint32_t quads[4];
    load_matrices(inputs + lane.matrix_row, quads);
    MOE_UNROLL
    for (int index = 0; index < 2; ++index) {
      const uint8_t* pair = inputs + lane.summaries + 8 * index * kStride;
      const typename Scales::Summary first(pair);
      const typename Scales::Summary second(pair + kStride);
      MOE_UNROLL
      for (int group = 0; group < Scales::kGroups; ++group) {
        int32_t dots[2][4];
        MOE_UNROLL
        for (int row = 0; row < kLanes; row += 2) {
          if constexpr (Scales::kGroups == 1) {
            multiply_signed_k32({codes_[0][row], codes_[0][row + 1], codes_[1][row], codes_[1][row + 1]},
                                {quads[2 * index], quads[2 * index + 1]}, lane.starts, dots[row / 2]);
          } else {
            multiply_signed_k16({codes_[group][row], codes_[group][row + 1]}, quads[2 * index + group], lane.starts,
                                dots[row / 2]);
          }
        }
        scales_.add(group, {dots[0][0], dots[0][2], dots[1][0], dots[1][2]}, first, totals[index][0]);
        scales_.add(group, {dots[0][1], dots[0][3], dots[1][1], dots[1][3]}, second, totals[index][1]);
      }
    }
  }

 private:
  Scales scales_;
  U32 codes_[2];
};

// A step of a float codec, in bf16. That holds every bf16 and fp8 weight exactly, and an fp16 one as the sum of two.
// Scales stay in fp32.
template <class Codec>
class Bf16Step {
  static constexpr int kWeightTerms = E4m3Codec<Codec> || PairCodec<Codec> ? 1 : 2;

 public:
  using Cursor = gpu::Cursor<Codec>;
  static constexpr Encoding kEncoding = Encoding::kPairs;
  static constexpr int kRoundBytes = sizeof(PairStep);

  struct Lane {
    int eighth, matrix_row;

    explicit MOE_DEVICE Lane(int stride)
        : eighth(threadIdx.x % 4),
          matrix_row(in_register(threadIdx.x % 8 * stride + threadIdx.x / 8 % 4 * sizeof(U32))) {}
  };

  MOE_DEVICE Bf16Step(const Lane& lane, Block block, int step) {
    if constexpr (ScaledFloatCodec<Codec>) scale_ = Codec::block_scale(block);
    const int eighth = kStepColumns / kFloatStep * step + lane.eighth;
    MOE_UNROLL
    for (int index = 0; index < 4; ++index) {
      if constexpr (E4m3Codec<Codec>) {
        // As tiny_e4m3, on two codes at once, and then times 2^120.
        const U32 both = Codec::e4m3(block).skip(kFloatStep * eighth).u32(index / 2 * 4) << (index % 2 ? 0 : 8);
        const U32 tiny = (both & 0x80008000) | (both >> 4 & 0x07f007f0);
        pairs_[0][index] = each_lane([&](int row) { return multiply_bf16_pairs(tiny[row], 0x7b807b80); });
      } else if constexpr (PairCodec<Codec>) {
        pairs_[0][index] = Codec::pair(block, step, 4 * lane.eighth + index);
      } else {
        const auto upper = [](F32 value) { return as_float((U32)value & 0xffff0000); };
        const auto pair = [](F32 low, F32 high) {
          return each_lane([&](int row) { return __byte_perm(((U32)low)[row], ((U32)high)[row], 0x7632); });
        };
        const F32 even = Codec::weight(block, eighth, 2 * index);
        const F32 odd = Codec::weight(block, eighth, 2 * index + 1);
        pairs_[0][index] = pair(even, odd);
        pairs_[1][index] = pair(even - upper(even), odd - upper(odd));
      }
    }
  }

  template <int kStride>
  MOE_DEVICE void add_two_products(const Lane& lane, const uint8_t* inputs, F32 (*totals)[2]) const {
    MOE_UNROLL
    for (int index = 0; index < 2; ++index) {
      uint32_t values[4];
      load_matrices(inputs + lane.matrix_row + 8 * index * kStride, values);
      MOE_UNROLL
      for (int row = 0; row < kLanes; row += 2) {
        float sums[4] = {};
        MOE_UNROLL
        for (int part = 0; part < 4 * kWeightTerms; part += 2) {
          const U32& low = pairs_[part / 4][part % 4];
          const U32& high = pairs_[part / 4][part % 4 + 1];
          multiply_bf16_k16({low[row], low[row + 1], high[row], high[row + 1]},
                            {values[part % 4], values[part % 4 + 1]}, sums);
        }
        MOE_UNROLL
        for (int element = 0; element < 4; ++element) {
          float& total = totals[index][element % 2][row + element / 2];
          total = fmaf(sums[element], scale_[row + element / 2], total);
        }
      }
    }
  }

 private:
  U32 pairs_[kWeightTerms][4];
  F32 scale_ = splat(1);
};

}  // namespace moe::gpu
