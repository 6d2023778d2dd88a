// Multiplies 32 columns of a float codec by inputs that are fp32. On the tensor cores both are TF32, which holds every
// bf16, fp16 and fp8 weight exactly and has the range of fp32.
#pragma once

#include "cuda/kernels/product/strip.h"

namespace moe::gpu {

// One step of a float codec's weights, for the plain kernel and that for a few tokens.
template <class Codec>
class FloatStep {
  static constexpr int kFragments = kStepColumns / kFloatStep;

 public:
  using Cursor = gpu::Cursor<Codec>;
  static constexpr Encoding kEncoding = Encoding::kFloats;
  struct Lane {};

  MOE_DEVICE FloatStep(Block block, int step) : block_(block), step_(step), scale_(splat(1)) {
    if constexpr (ScaledFloatCodec<Codec>) scale_ = Codec::block_scale(block);
  }

  // Eight columns of a lane's four rows, which are its two of each of two products.
  struct Fragment {
    F32 columns[kFloatStep];
  };

  MOE_DEVICE Fragment fragment(int index) const {
    Fragment weights;
    MOE_UNROLL
    for (int column = 0; column < kFloatStep; ++column) {
      if constexpr (E4m3Codec<Codec> && kArchitecture >= 89) {
        const U32 words = Codec::e4m3(block_).skip(kFloatStep * (kFragments * step_ + index)).u32(column / 4 * 4);
        weights.columns[column] =
            each_lane([&](int row) { return e4m3_at(words[row], column % 2 * 2 + column / 2 % 2); });
      } else if constexpr (ScaledFloatCodec<Codec>) {
        weights.columns[column] = Codec::unscaled(block_, kFragments * step_ + index, column);
      } else {
        weights.columns[column] = Codec::weight(block_, kFragments * step_ + index, column);
      }
    }
    return weights;
  }

  // Adds this thread's rows times one input to `total`.
  MOE_DEVICE void add_product(const Lane&, const uint8_t* input, F32& total) const {
    F32 sum{};
    MOE_UNROLL
    for (int index = 0; index < kFragments; ++index) add_fragment(fragment(index), index, input, sum);
    total = multiply_add(sum, scale_, total);
  }

  // Does the same for `count` inputs, `stride` bytes apart, and decodes the weights only once.
  template <int kMost>
  MOE_DEVICE void add_to_each(const Lane&, const uint8_t* inputs, int stride, int count, F32 (&totals)[kMost]) const {
    MOE_ROLLED
    for (int index = 0; index < kFragments; ++index) {
      const Fragment weights = fragment(index);
      MOE_UNROLL
      for (int input = 0; input < kMost; ++input) {
        if (input && input >= count) break;
        F32 sum{};
        add_fragment(weights, index, inputs + input * stride, sum);
        totals[input] = multiply_add(sum, scale_, totals[input]);
      }
    }
  }

  // Adds the warp's strip times eight inputs, `stride` bytes apart, to `totals`. The order of columns is free, since
  // both sides share it.
  MOE_DEVICE void add_products(const Fragment& weights, const uint8_t* inputs, int stride, int terms,
                               F32 (&totals)[2]) const {
    const int lane = threadIdx.x % kWarp;
    const uint8_t* lane_inputs = inputs + lane / 4 * stride + lane % 4 * 2 * sizeof(F32);
    F32 values[2] = {load<F32>(lane_inputs), load<F32>(lane_inputs + sizeof(F32))};
    float sums[2][4] = {};
    const auto add_term = [&] {
      MOE_UNROLL
      for (int column = 0; column < kFloatStep; column += 2) {
        float& first = values[column / 4][column % 4];
        float& second = values[column / 4][column % 4 + 1];
        const uint32_t rounded[2] = {round_to_tf32(first), round_to_tf32(second)};
        const U32 even = (U32)weights.columns[column];
        const U32 odd = (U32)weights.columns[column + 1];
        multiply_tf32_k8({even[0], even[1], odd[0], odd[1]}, rounded, sums[0]);
        multiply_tf32_k8({even[2], even[3], odd[2], odd[3]}, rounded, sums[1]);
        first -= same_bits<float>(rounded[0]);
        second -= same_bits<float>(rounded[1]);
      }
    };
    add_term();
    if (terms == 2) add_term();
    totals[0] = multiply_add({sums[0][0], sums[0][2], sums[1][0], sums[1][2]}, scale_, totals[0]);
    totals[1] = multiply_add({sums[0][1], sums[0][3], sums[1][1], sums[1][3]}, scale_, totals[1]);
  }

 private:
  static MOE_DEVICE void add_fragment(const Fragment& weights, int index, const uint8_t* input, F32& sum) {
    const F32 values[2] = {load<F32>(input + 2 * index * sizeof(F32)),
                           load<F32>(input + (2 * index + 1) * sizeof(F32))};
    MOE_UNROLL
    for (int column = 0; column < kFloatStep; ++column) {
      sum = multiply_add(weights.columns[column], splat(values[column / 4][column % 4]), sum);
    }
  }

  Block block_;
  int step_;
  F32 scale_;
};

}  // namespace moe::gpu
