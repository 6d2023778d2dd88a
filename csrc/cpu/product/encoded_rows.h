// Holds inputs in the form that a codec's kernels read.
#pragma once

#include <algorithm>

#include "common/packed_matrix.h"
#include "cpu/kernel_tables.h"

namespace moe {

// The inputs of one matrix, encoded for its codec, with each term a row of its own.
class EncodedRows {
 public:
  EncodedRows() = default;
  EncodedRows(const CodecKernels* kernels, int columns, int terms, RefinementRule rule)
      : kernels_(kernels), terms_(terms), rule_(rule) {
    size_t bytes = offset_of(round_up(columns, kStepColumns));
    if (terms == 1 && kernels->encode_refined) {
      refinements_ = {bytes, round_up<size_t>(bytes + ceil_div(columns, kStepColumns), 64)};
      bytes += refinements_.terms;
    }
    // An odd number of lines keeps rows out of each other's cache sets.
    stride_ = (ceil_div<size_t>(bytes, 64) | 1) * 64;
  }

  size_t bytes(int rows) const { return rows * terms_ * stride_; }
  void place(uint8_t* start) { start_ = start; }
  const uint8_t* row(int index, int term) const { return at(index, term); }

  Refinements refinements() const { return refinements_; }

  // Encodes some columns of a row. It overwrites `values`, which must have room for whole steps.
  void encode(int index, int first_column, int count, float* values) const {
    const int padded = round_up(count, kStepColumns);
    std::fill(values + count, values + padded, 0.0f);
    const int steps = padded / kernels_->step_columns;
    if (refinements_.flags) {
      uint8_t* const encoded = at(index, 0) + offset_of(first_column);
      uint8_t* const flags = at(index, 0) + refinements_.flags + first_column / kStepColumns;
      return kernels_->encode_refined(values, steps, rule_, encoded, flags, encoded + refinements_.terms);
    }
    for (int term = 0; term < terms_; ++term)
      kernels_->encode(values, steps, at(index, term) + offset_of(first_column), term + 1 < terms_);
  }

 private:
  size_t offset_of(int column) const { return size_t(column / kernels_->step_columns) * kernels_->encoded_step_bytes; }
  uint8_t* at(int index, int term) const { return start_ + (size_t(index) * terms_ + term) * stride_; }

  const CodecKernels* kernels_ = nullptr;
  int terms_ = 0;
  RefinementRule rule_{};
  size_t stride_ = 0;
  Refinements refinements_{};
  uint8_t* start_ = nullptr;
};

}  // namespace moe
