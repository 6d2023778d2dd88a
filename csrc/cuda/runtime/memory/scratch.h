// Divides the device's scratch for one call. Each pass reads the weights again, so it takes as many tokens as it can.
// To that end `down` may run in ranges of the output's columns, each of which reads only its own rows of the weights.
#pragma once

#include <algorithm>

#include "cuda/runtime/workspace.h"

namespace moe::gpu {

// A workspace's `scratch_bytes` are counted for floats, so no encoding may be larger.
static_assert(2 * sizeof(ByteStep) <= kFloatStepBytes && 2 * sizeof(PairStep) <= kFloatStepBytes);

// The sizes and places of a call's passes. It uses only as many bytes as its own workspace asked for, so layers of
// other shapes do not change how a batch is divided. The caller holds the scratch's mutex.
class Scratch {
  // Fewer columns would leave a GPU short of blocks. Ranges are whole blocks of every kernel.
  static constexpr int kLeastColumns = 512;
  static constexpr int kColumnUnit = 256;

 public:
  // What a token and its routes take.
  struct Needs {
    size_t input_row_bytes, hidden_row_bytes;
    int waiting_columns;  // of a gate that runs alone, whose sums wait for those of up
    int top_k;
  };

  // The regions of one pass. They lie in this order, with nothing between them.
  struct Pass {
    uint8_t *inputs, *hidden, *sums, *end;
    int columns;  // of a range
  };

  Scratch(const Workspace& workspace, const Needs& needs)
      : workspace_(workspace), needs_(needs), width_(round_up(workspace.spec.width, kStepColumns)) {}

  // Return the most tokens in a pass: with `down` in ranges of columns, and with `down` in one piece.
  int pass_tokens() const { return tokens_with(std::min(width_, kLeastColumns)); }
  int pass_tokens_in_one_range() const { return tokens_with(width_); }

  Pass divide(size_t tokens) const {
    const size_t routes = tokens * needs_.top_k;
    uint8_t* inputs = workspace_.scratch->buffer().get();
    uint8_t* hidden = inputs + tokens * needs_.input_row_bytes;
    uint8_t* sums = hidden + routes * needs_.hidden_row_bytes;
    const size_t columns_that_fit = (inputs + workspace_.spec.scratch_bytes - sums) / (routes * sizeof(float));
    const int columns = columns_that_fit >= size_t(width_) ? width_ : columns_that_fit / kColumnUnit * kColumnUnit;
    return {inputs, hidden, sums, sums + routes * sums_row_bytes(columns), columns};
  }

 private:
  size_t sums_row_bytes(int columns) const { return std::max(columns, needs_.waiting_columns) * sizeof(float); }

  int tokens_with(int columns) const {
    const size_t route_bytes = needs_.hidden_row_bytes + sums_row_bytes(columns);
    const size_t token_bytes = needs_.input_row_bytes + needs_.top_k * route_bytes;
    return std::min<size_t>(workspace_.spec.scratch_bytes / token_bytes, workspace_.spec.most_routes / needs_.top_k);
  }

  const Workspace& workspace_;
  const Needs needs_;
  const int width_;
};

}  // namespace moe::gpu
