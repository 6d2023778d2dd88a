// A linear layer on the CPU: packed matrices that take the same inputs, and whose outputs lie side by side.
#pragma once

#include <vector>

#include "common/batch.h"
#include "cpu/product/product.h"
#include "cpu/product/read_ahead_trial.h"
#include "cpu/runtime/scratch.h"
#include "cpu/threads/pool.h"

namespace moe {

// One matrix of a linear layer, as Python gives it. Its memory outlasts the layer, and has one slot.
struct LinearPart {
  Layout layout;
  const MatrixSlice* slices;
  int32_t slice_count;
  const CodecKernels* kernels;
};

// What Python gives to create a linear layer.
struct LinearSpec {
  const TierKernels* tier;
  const LinearPart* parts;
  int32_t part_count;
  int32_t threads;
  bool precise;
  bool poison;  // fill scratch and output with NaN before use
};

// Packed matrices, with the threads that run them. Every output is computed whole by one thread, so neither the slices
// nor the threads change any result.
class Linear {
 public:
  Linear(const LinearSpec& spec, const Topology& topology);

  int inputs() const { return parts_[0].product.layout().columns; }
  int outputs() const { return outputs_; }

  // Writes a contiguous row of `out`, in the type of `x`, for each token.
  void forward(const Matrix& x, int64_t tokens, uint8_t* out, Pool& pool, CallMemory& memory) const;

  // Writes the weights of each row that the first column of `ids` names. Throws if there is no such row.
  void decode_rows(const Matrix& ids, int64_t count, float* out, Pool& pool) const;

 private:
  class Call;

  void decode_row(int64_t row, float* out) const;

  struct Part {
    MatrixProduct product;
    int first_output;
    int encoded_by;  // the first part with the same codec, whose encoded inputs it shares
  };

  struct Task {
    int part;
    Strip strip;
  };

  using TasksByShare = std::vector<std::vector<Task>>;

  const TierKernels& tier_;
  const bool poison_;
  const ThreadGroup thread_group_;
  std::vector<Part> parts_;
  TasksByShare tasks_[3];  // by Cut
  int outputs_ = 0;
  size_t bytes_ = 0;
  ReadAheadTrial* read_ahead_;  // for the one call that has the pool
};

}  // namespace moe
