// A layer in host memory, as the CPU's runtime shows it to a device's.
#pragma once

#include "common/activation.h"
#include "common/batch.h"

namespace moe {

enum Role { kGate, kUp, kDown };

// A whole number of steps in every codec. Rows are divided in these, since they become the next projection's columns.
inline constexpr int kStepColumns = 32;

// A slice's rows of one projection. Offsets count from the start of an expert's bytes in that slice.
struct PackedRows {
  int first_row, rows;
  bool has_bias;
  size_t tile_bytes, tiles_offset, bias_offset, multiplier_offset;
};

struct PackedSlice {
  uint8_t* bank;
  size_t expert_bytes;
  PackedRows parts[3];  // by Role
};

struct PackedLayer {
  int64_t handle;
  const char* (*forward)(int64_t handle, const Batch*);  // returns null, or an error message
  const PackedSlice* slices;
  int slice_count, experts;
  Layout layouts[3];  // by Role
  Activation activation;
  bool precise, weight_on_input, poison;
};

}  // namespace moe
