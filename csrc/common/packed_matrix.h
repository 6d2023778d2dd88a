// A packed matrix in RAM, which is the unit of packing and of multiplying. moe_plugin/storage/matrix.py lays it out.
#pragma once

#include <vector>

#include "formats/layout.h"

namespace moe {

// A whole number of steps in every codec. Rows are divided in these, since they become the next matrix's columns.
inline constexpr int kStepColumns = 32;

// Where a range of a matrix's rows lies: their tiles, their fp32 bias if there is one, and the matrix's fp32
// multiplier. Offsets count from the start of a slot.
struct PackedRows {
  int first_row, rows;
  bool has_bias;
  size_t tile_bytes, tiles_offset, bias_offset, multiplier_offset;
};

// The rows of a matrix that one NUMA node holds. Each slot holds them for another matrix of the same layout, such as
// another expert's.
struct MatrixSlice {
  uint8_t* bank;
  size_t slot_bytes;
  uint8_t* const* starts;  // the address of each slot, if a cache moves them about, or else null
  PackedRows part;

  uint8_t* at(int slot, size_t offset) const { return (starts ? starts[slot] : bank + slot * slot_bytes) + offset; }

  // Rows are numbered as in the whole matrix.
  uint8_t* tiles(int slot, int row) const {
    return at(slot, part.tiles_offset) + (row - part.first_row) / kTileRows * part.tile_bytes;
  }
  float* bias(int slot, int row) const {
    return part.has_bias ? reinterpret_cast<float*>(at(slot, part.bias_offset)) + (row - part.first_row) : nullptr;
  }
  float& multiplier(int slot) const { return *reinterpret_cast<float*>(at(slot, part.multiplier_offset)); }
};

// A matrix with all its slices. It does not own their memory.
struct PackedMatrix {
  Layout layout;
  std::vector<MatrixSlice> slices;
};

}  // namespace moe
