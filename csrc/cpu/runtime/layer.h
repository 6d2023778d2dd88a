#pragma once

#include <atomic>
#include <vector>

#include "common/packed_layer.h"
#include "cpu/kernel_tables.h"
#include "cpu/runtime/pages.h"
#include "cpu/runtime/pool.h"

namespace moe {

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

// All that a layer has done. Python reads it in place, so that watching never holds up a call.
struct Work {
  std::atomic<int64_t> routes, inactive_routes, bytes, nanoseconds;
};

// One NUMA node's rows of every projection of every expert. An expert's are one contiguous, position-independent run
// of bytes: for each projection its tiles, then its fp32 bias if it has one, then its fp32 multiplier.
class Slice {
 public:
  Slice(const LayerSpec& spec, const Share& share);

  const Pages& bank() const { return bank_; }
  PackedSlice packed() const { return {bank_.data(), expert_bytes_, {parts_[0], parts_[1], parts_[2]}}; }
  int first_row(Role role) const { return parts_[role].first_row; }
  int rows(Role role) const { return parts_[role].rows; }

  // Rows are numbered as in the whole projection.
  uint8_t* tiles(int expert, Role role, int row) const {
    return at(expert, parts_[role].tiles_offset) + (row - first_row(role)) / kTileRows * parts_[role].tile_bytes;
  }
  float* bias(int expert, Role role, int row) const {
    const PackedRows& part = parts_[role];
    return part.has_bias ? reinterpret_cast<float*>(at(expert, part.bias_offset)) + (row - part.first_row) : nullptr;
  }
  float& multiplier(int expert, Role role) const {
    return *reinterpret_cast<float*>(at(expert, parts_[role].multiplier_offset));
  }

 private:
  uint8_t* at(int expert, size_t offset) const { return bank_.data() + expert * expert_bytes_ + offset; }

  PackedRows parts_[3] = {};
  size_t expert_bytes_ = 0;
  Pages bank_;
};

// The packed experts of one layer. Every output is computed whole on one node, so slicing changes no result.
class Layer {
 public:
  Layer(const LayerSpec& spec, const Topology& topology);

  void pack(Pool& pool, int expert, Role role, const Source& source, const float* bias, float multiplier);

  const LayerSpec& spec() const { return spec_; }
  const Crew& crew() const { return crew_; }
  const std::vector<Slice>& slices() const { return slices_; }  // one for each of the crew's shares
  const ProjectionSpec& projection(Role role) const { return spec_.projections[role]; }
  bool gated() const { return projection(kGate).kernels; }
  int width() const { return projection(kUp).layout.columns; }
  // Encodings of each input, every one of what those before it lost.
  int terms(Role role) const { return spec_.precise && projection(role).kernels->encoding_is_lossy ? 2 : 1; }
  size_t bytes() const;
  Work& work() const { return work_; }
  // It lasts as long as the layer.
  const PackedLayer& show(int64_t handle, decltype(PackedLayer::forward) forward);

 private:
  LayerSpec spec_;
  Crew crew_;
  std::vector<Slice> slices_;
  std::vector<PackedSlice> packed_slices_;
  PackedLayer packed_{};
  mutable Work work_;
};

}  // namespace moe
