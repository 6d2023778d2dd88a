#pragma once

#include <deque>
#include <optional>

#include "common/slot_change.h"
#include "vulkan/runtime/workspace.h"

namespace moe::vulkan {

struct VulkanLayerSpec {
  Workspace* workspace;
  Computation computation;
  const PackedExperts* to_upload;            // has the device's experts. It may be freed afterwards.
  const HostLayer* on_host;                  // or null
  const int32_t* uploaded_slots;             // by device slot
  const int32_t *device_slots, *host_slots;  // by expert id, or -1
  int32_t experts, slots;
  int64_t bank_bytes;  // the most in one allocation
  Shader shaders[3];   // by Role; empty for the gate of ungated experts
};

// Mirrored in shaders/block.glsl.
struct Projection {
  uint8_t codebook[16];
  uint64_t strips;
  uint32_t rows, columns, block_columns, scale_type, tile_bytes, has_bias, is_down, is_weighted;
};

// A layer's experts on the device, and the maps that divide routes between it and the CPU. An expert is the same bytes
// on both sides.
class Layer : public Object {
 public:
  explicit Layer(const VulkanLayerSpec& spec);

  Device& device() const { return workspace_.device; }

  // `x` and `weights` are fp32, and x's columns are adjacent. It returns when the output is whole.
  void forward(const Batch& batch);
  // Routes to each expert, then those that ran on the device, then inactive ones.
  void route_counts(int64_t* counts) const;
  void counts_by_expert(int64_t* counts) const;

  // Swaps, for a layer whose every expert the CPU has.
  void check_change(int expert, int slot) const;
  void remap(int expert, int slot);
  // Into a slot that no map names. A piece starts only between two calls, and it returns when the last has arrived.
  void upload_expert(int expert, int slot) const;

 private:
  struct Shares {
    std::vector<Route> on_device;
    std::vector<int32_t> host_ids;
    bool host_has_work = false;
  };

  Place place_of(int slot) const { return {banks_[slot / bank_slots_], slot % bank_slots_ * expert_bytes_}; }
  void upload(
      const PackedExperts& from, int slot, Place to, const std::function<void()>& before_each_piece = [] {}) const;
  void describe(const PackedExperts& source, bool weight_on_input);
  void record(const VulkanLayerSpec& spec, int variant);

  Shares divide(const Batch& batch);
  void run_on_host(const Batch& batch, const Shares& shares) const;
  void run_pass(std::span<const Route> routes, const Matrix& x, float* out, const std::function<void()>& meanwhile);

  Workspace& workspace_;
  const HostLayer* on_host_;
  const Sizes sizes_;
  const bool poison_;
  const int slots_;
  std::vector<int32_t> device_slots_, host_slots_;  // under the workspace's mutex
  std::vector<std::atomic<int64_t>> counts_;
  size_t expert_bytes_ = 0, bank_slots_;
  std::deque<Buffer> banks_;
  std::optional<Buffer> strips_;
  Projection projections_[3] = {};
  std::deque<Commands> variants_;
};

}  // namespace moe::vulkan
