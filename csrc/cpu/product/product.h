// The product of a packed matrix and encoded inputs, a strip at a time. It knows nothing of experts or routes.
#pragma once

#include <utility>

#include "cpu/product/encoded_rows.h"
#include "cpu/product/strips.h"

namespace moe {

// Where a strip's sums go, and how its kernel is to run.
struct StripCall {
  float* out;  // a row for each term of each input
  int out_stride;
  const uint8_t* next_tiles;  // what this thread will probably read next
  uint8_t* scratch;           // the thread's own, of CodecKernels::scratch_bytes
  bool may_round_differently;
  ReadAhead read_ahead;
};

// A packed matrix with the kernels of its codec.
class MatrixProduct {
 public:
  // `kernels` is null for a matrix that has no rows.
  MatrixProduct(PackedMatrix matrix, const CodecKernels* kernels, bool is_precise)
      : matrix_(std::move(matrix)),
        kernels_(kernels),
        terms_(kernels && is_precise && kernels->encoding_is_lossy ? 2 : 1) {}

  const PackedMatrix& matrix() const { return matrix_; }
  const Layout& layout() const { return matrix_.layout; }
  const CodecKernels* kernels() const { return kernels_; }
  // How many times each input is encoded. Each further term encodes what those before it lost.
  int terms() const { return terms_; }

  // Returns rows of inputs for this matrix, which have no memory until they are placed.
  EncodedRows input_rows(RefinementRule rule) const { return {kernels_, layout().columns, terms_, rule}; }

  const uint8_t* tiles(int slot, const Strip& strip) const { return slice(strip).tiles(slot, strip.first_row); }

  // Multiplies a strip by `count` of the inputs. `row_of` gives the row of each.
  template <class RowOf>
  void multiply(int slot, const Strip& strip, const EncodedRows& inputs, int count, const RowOf& row_of,
                const StripCall& call) const {
    __builtin_prefetch(&slice(strip).multiplier(slot));
    const uint8_t* rows[kMaxInputs];
    for (int index = 0; index < count; ++index) {
      const int row = row_of(index);
      for (int term = 0; term < terms_; ++term) rows[index * terms_ + term] = inputs.row(row, term);
    }
    kernels_->multiply({.layout = &layout(),
                        .tiles = tiles(slot, strip),
                        .tile_count = ceil_div(strip.rows, kTileRows),
                        .next_tiles = call.next_tiles,
                        .inputs = rows,
                        .input_count = count * terms_,
                        .refinements = inputs.refinements(),
                        .out = call.out,
                        .out_stride = call.out_stride,
                        .scratch = call.scratch,
                        .may_round_differently = call.may_round_differently,
                        .read_ahead = call.read_ahead});
  }

  // Returns how the sums of the input at `index` become its outputs, which are also multiplied by `weight`.
  Projected projected(int slot, const Strip& strip, const float* sums, int index, float weight) const {
    return projected(strip, sums, index, weight * slice(strip).multiplier(slot),
                     slice(strip).bias(slot, strip.first_row));
  }

  // The same, with a factor and a bias from elsewhere.
  Projected projected(const Strip& strip, const float* sums, int index, float factor, const float* bias) const {
    return {sums + size_t(index) * terms_ * strip.stride(), terms_, strip.stride(), factor, bias};
  }

 private:
  const MatrixSlice& slice(const Strip& strip) const { return matrix_.slices[strip.slice]; }

  PackedMatrix matrix_;
  const CodecKernels* kernels_;
  int terms_;
};

}  // namespace moe
