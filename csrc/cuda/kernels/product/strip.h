// Reads a strip's weights and stores its results, for every kernel that multiplies.
// A strip is 32 rows of a projection: eight threads' vectors, and one step of the next projection's inputs.
#pragma once

#include "common/activation_functions.h"
#include "cuda/kernels/encode.h"
#include "cuda/kernels/routes.h"
#include "formats/codec.h"

namespace moe::gpu {

// Returns one byte of the word, read as E4M3. It needs sm_89 or later. Calls for neighbouring bytes share a conversion.
MOE_DEVICE float e4m3_at(uint32_t word, int byte) {
  return __half2float(__ushort_as_half(widen_e4m3_pair(word >> byte / 2 * 16) >> byte % 2 * 16));
}

// Moves along one vector of a strip, `stride` steps at a time, without dividing.
template <class Codec>
class Cursor {
 public:
  // Rows beyond the matrix read those of an earlier tile, so that loops need no test. Their sums are dropped.
  MOE_DEVICE Cursor(const Projection& projection, const uint8_t* expert, int strip, int vector, int step, int stride)
      : Cursor(projection.layout, projection.block_bytes, vector, step, stride) {
    const bool second = vector >= kVectorsPerTile && strip * kStepColumns + kTileRows < layout_.rows;
    enter(expert + projection.strips[strip].tiles + (second ? projection.tile_bytes : 0), step);
  }

  // Moves along one vector of the tile at that address.
  MOE_DEVICE Cursor(const Layout& layout, int block_bytes, const uint8_t* tile, int vector, int step, int stride)
      : Cursor(layout, block_bytes, vector, step, stride) {
    enter(tile, step);
  }

  MOE_DEVICE Block block() const { return {start_, row_, &layout_}; }
  MOE_DEVICE int step() const { return step_; }  // within the block
  MOE_DEVICE const uint8_t* tile() const { return tile_; }
  MOE_DEVICE F32 scaled(F32 sums) const { return scale_rows<Codec>({tile_, row_, &layout_}, sums); }

  MOE_DEVICE void advance() {
    step_ += stride_steps_;
    const bool carry = step_ >= block_steps_;
    step_ -= carry ? block_steps_ : 0;
    start_ += stride_bytes_ + (carry ? block_bytes_ : 0);
  }

 private:
  MOE_DEVICE Cursor(const Layout& layout, int block_bytes, int vector, int step, int stride)
      : layout_(layout),
        row_(in_register(vector % kVectorsPerTile * kLanes)),
        block_bytes_(block_bytes),
        block_steps_(ceil_div(layout_.block_columns, kStepColumns)),
        step_(step % block_steps_),
        stride_steps_((stride - 1) % block_steps_ + 1),
        stride_bytes_((stride - 1) / block_steps_ * block_bytes_) {}

  MOE_DEVICE void enter(const uint8_t* tile, int step) {
    tile_ = tile;
    start_ = tile_ + kTileRows * kRowPrefix<Codec> + int64_t{step / block_steps_} * block_bytes_;
  }

  Layout layout_;
  const uint8_t *tile_, *start_;
  int row_, block_bytes_, block_steps_, step_, stride_steps_, stride_bytes_;
};

// Returns the encoded inputs that a route multiplies in this phase.
MOE_DEVICE const uint8_t* input_row(const Product& product, int route) {
  return product.inputs.row(product.phase == Phase::kDown ? route : route / product.routes.top_k);
}

struct WeightedRoute {
  int route;
  float weight;  // one, unless it applies in this phase
};

MOE_DEVICE WeightedRoute with_weight(const Product& product, int route) {
  return {route, (product.phase == Phase::kDown) != product.weight_on_input ? weight_of(product.routes, route) : 1};
}

// Turns a route's sums into rows of `sums` or into a step of `hidden`. `gate` counts only if it shares the launch.
// Eight neighbouring threads hold a strip. The whole warp must call it, `wanted` or not.
MOE_DEVICE void finish_strip(const Product& product, const uint8_t* expert, WeightedRoute weighted, int strip,
                             F32 values, F32 gate, bool wanted) {
  const int route = weighted.route;
  const float weight = weighted.weight;
  const int vector = threadIdx.x % kStripVectors;
  const int row = strip * kStepColumns + vector * kLanes;
  const int rows = product.projections[0].layout.rows;
  const bool is_down = product.phase == Phase::kDown;
  const auto project = [&](const Projection& projection, F32 sums) {
    const StripOffsets& offsets = projection.strips[strip];
    const F32 bias =
        projection.has_bias && row < rows ? load<F32>(expert + offsets.bias + vector * sizeof(F32)) : F32{};
    return multiply_add(sums, splat(load<float>(expert + offsets.multiplier) * (is_down ? 1 : weight)), bias);
  };
  values = project(product.projections[0], values);
  const int64_t place = int64_t{route} * product.strips + strip - product.first_strip;
  F32& stored = reinterpret_cast<F32*>(product.sums)[place * kStripVectors + vector];
  if (is_down || product.phase == Phase::kGateAlone) {
    if (wanted) stored = is_down ? values * weight : values;
    return;
  }
  if (product.phase == Phase::kGateAndUp) gate = project(product.projections[1], gate);
  if (product.phase == Phase::kUpAfterGate) gate = stored;
  const F32 hidden = activate(product.activation, gate, values);
  encode_step(product.hidden, ChoiceByGroup{}, route, strip, select(I32{0, 1, 2, 3} + row < rows, hidden, F32{}),
              wanted);
}

}  // namespace moe::gpu
