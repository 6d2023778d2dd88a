#pragma once

#include "cpu/kernel_tables.h"
#include "cpu/runtime/pages.h"
#include "cpu/runtime/pool.h"

namespace moe {

enum Role { kGate, kUp, kDown };

// The specs are mirrored in moe_plugin/native/abi.py.
struct ProjectionSpec {
  const CodecKernels* kernels;  // null for the gate of ungated experts
  Layout layout;
  bool has_bias;
};

struct LayerSpec {
  const TierKernels* tier;
  ProjectionSpec projections[3];  // by Role
  Activation activation;
  int32_t experts;
  int32_t threads;
  bool precise;
  bool weight_on_input;
  bool poison;  // fill scratch and output with NaN before use, so that reading or leaving any of it shows
};

// Where one projection lies in an expert: its tiles, then its fp32 bias if it has one, then its fp32 multiplier.
struct Projection : ProjectionSpec {
  size_t tile_bytes, tiles_offset, bias_offset, multiplier_offset;
  int terms;  // encodings of each input, every one of what those before it lost

  int tile_count() const { return ceil_div(layout.rows, kTileRows); }
};

// The packed experts of one layer. An expert is one contiguous, position-independent run of bytes.
class Layer {
 public:
  explicit Layer(const LayerSpec& spec);

  void pack(Pool& pool, int expert, Role role, const Source& source, const float* bias, float multiplier);

  const LayerSpec& spec() const { return spec_; }
  const Projection& projection(Role role) const { return projections_[role]; }
  bool gated() const { return projections_[kGate].kernels; }
  int width() const { return projections_[kUp].layout.columns; }
  int intermediate() const { return projections_[kUp].layout.rows; }
  size_t bytes() const { return bank_.size(); }

  uint8_t* start(int expert) const { return bank_.data() + expert * expert_bytes_; }
  uint8_t* tiles(int expert, Role role, int first_row) const {
    const Projection& projection = projections_[role];
    return start(expert) + projection.tiles_offset + first_row / kTileRows * projection.tile_bytes;
  }
  float* bias(int expert, Role role, int first_row) const {
    const Projection& projection = projections_[role];
    return projection.has_bias ? reinterpret_cast<float*>(start(expert) + projection.bias_offset) + first_row : nullptr;
  }
  float& multiplier(int expert, Role role) const {
    return *reinterpret_cast<float*>(start(expert) + projections_[role].multiplier_offset);
  }

 private:
  LayerSpec spec_;
  Projection projections_[3] = {};
  size_t expert_bytes_ = 0;
  Pages bank_;
};

}  // namespace moe
