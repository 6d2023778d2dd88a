// Swaps of experts while a model serves. moe_plugin/backends/gpu/uploads.py describes the steps of one.
#pragma once

#include "vulkan/runtime/background_jobs.h"
#include "vulkan/runtime/layer.h"

namespace moe::vulkan {

// Moves experts into the slots of some layers of one device. Only its destructor waits for a copy.
class Uploads : public Object {
 public:
  explicit Uploads(std::span<Layer* const> layers) : layers_(layers.begin(), layers.end()) {}
  ~Uploads() override { background_.wait(); }

  // Fills a row of `counts` for each layer with its routes to each expert.
  void read_route_counts(int64_t* counts, size_t row_length) const {
    for (size_t index = 0; index < layers_.size(); ++index)
      layers_[index]->read_counts_by_expert(counts + index * row_length);
  }

  void remap(std::span<const SlotChange> changes) const {
    for (const auto& [layer, expert, slot] : changes) layers_.at(layer)->remap(expert, slot);
  }

  // Starts copying experts into vacant slots, and numbers the copies from `number` on.
  void start(std::span<const SlotChange> uploads, int64_t number) {
    for (const auto& [layer, expert, slot] : uploads) layers_.at(layer)->check_change(expert, slot);
    background_.start([this, number, changes = std::vector(uploads.begin(), uploads.end())]() mutable {
      for (const auto& [layer, expert, slot] : changes) {
        layers_[layer]->upload_expert(expert, slot);
        last_arrived_ = number++;
      }
    });
  }

  // Returns the number up to which every copy has ended, or -1.
  int64_t last_arrived() {
    layers_[0]->device().check_usable();
    background_.throw_if_failed();
    return last_arrived_;
  }

 private:
  const std::vector<Layer*> layers_;
  std::atomic<int64_t> last_arrived_{-1};
  BackgroundJobs background_;
};

}  // namespace moe::vulkan
