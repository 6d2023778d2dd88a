// The tensors of one call of a layer.
#pragma once

#include "common/base.h"

namespace moe {

// One of the caller's two-dimensional tensors. Strides count elements.
struct Matrix {
  const uint8_t* start;
  Dtype type;
  int64_t row_stride, column_stride;

  MOE_INLINE const uint8_t* at(int64_t row, int64_t column = 0) const {
    return start + (row * row_stride + column * column_stride) * size_of(type);
  }
  Matrix from_row(int64_t row) const { return {at(row), type, row_stride, column_stride}; }
};

// Some tokens, with the ids and the weights of their routes, and the place for their outputs.
struct Batch {
  Matrix x, ids, weights;
  uint8_t* out;  // contiguous, in `out_type`
  int64_t tokens;
  int top_k;
  // Only the CPU reads these two, which are for its share of a GPU's layer.
  bool has_float_output = false;
  int awake_microseconds = 0;  // for which its threads should expect another batch

  Dtype out_type() const { return has_float_output ? Dtype::kF32 : x.type; }

  // Cuts the batch into parts of nearly equal size, and calls `function` with each.
  template <class Function>
  void in_parts(int64_t max_tokens, int width, const Function& function) const {
    if (tokens == 0) return;
    const int64_t size = ceil_div(tokens, ceil_div(tokens, max_tokens));
    for (int64_t first = 0; first < tokens; first += size) {
      function(Batch{x.from_row(first), ids.from_row(first), weights.from_row(first),
                     out + first * width * size_of(out_type()), size < tokens - first ? size : tokens - first, top_k,
                     has_float_output, awake_microseconds});
    }
  }
};

// In batches of up to this many, a token's output does not depend on the others.
inline constexpr int kReproducibleTokens = 16;

}  // namespace moe
