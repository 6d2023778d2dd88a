// One layer's experts on a Vulkan device.
#pragma once

#include <deque>
#include <optional>

#include "common/route_totals.h"
#include "common/slot_change.h"
#include "vulkan/runtime/workspace.h"

namespace moe::vulkan {

// What Python gives to make a Layer.
struct VulkanLayerSpec {
  Workspace* workspace;
  Computation computation;
  const PackedExperts* to_upload;            // has the device's experts. It may be freed afterwards.
  const HostLayer* on_host;                  // the CPU's experts, or null
  const int32_t* uploaded_slots;             // by slot on the device: that expert's slot in `to_upload`
  const int32_t *device_slots, *host_slots;  // by expert id, or -1
  int32_t experts, slots;
  int64_t bank_bytes;  // the most in one allocation
  Shader shaders[3];   // by Role; empty for the gate of ungated experts
};

// The push constants of multiply.comp, which describe one matrix of an expert. Mirrored in shaders/block.glsl.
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

  // Runs a batch, and returns when the output is whole. `x` and `weights` are fp32, and x's columns are adjacent.
  void forward(const Batch& batch);
  RouteTotals route_totals() const;
  void read_counts_by_expert(int64_t* counts) const;

  // The rest is for swaps, in a layer whose every expert the CPU has.

  // Throws unless the layer can give that expert that slot.
  void check_change(int expert, int slot) const;
  // Gives the expert that slot, or with kNoSlot returns it to the CPU.
  void remap(int expert, int slot);
  // Copies an expert into a slot that no map names, and returns when it has arrived. A piece starts only between two
  // calls.
  void upload_expert(int expert, int slot) const;

 private:
  // A batch's routes, divided between the device and the CPU.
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
  std::vector<std::atomic<int64_t>> counts_;        // of routes, by expert
  std::atomic<int64_t> resident_routes_ = 0;
  std::atomic<int64_t> inactive_routes_ = 0;
  size_t expert_bytes_ = 0;
  size_t bank_slots_;  // the experts in each allocation
  std::deque<Buffer> banks_;
  std::optional<Buffer> strips_;
  Projection projections_[3] = {};
  std::deque<Commands> variants_;  // recorded once for each entry of kGroupRoutes
};

}  // namespace moe::vulkan
