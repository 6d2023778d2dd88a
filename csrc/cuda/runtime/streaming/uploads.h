// Swaps of experts while a model serves. moe_plugin/backends/gpu/uploads.py describes the steps of one.
#pragma once

#include <algorithm>
#include <deque>
#include <set>

#include "cuda/runtime/layer.h"

namespace moe::gpu {

// Moves experts into the slots of some layers of one device. No method waits for the GPU.
class Uploads {
 public:
  explicit Uploads(std::span<Layer* const> layers)
      : device(layers[0]->workspace().spec.device), layers_(layers.begin(), layers.end()) {
    for (const Layer* layer : layers) {
      workspaces_.insert(&layer->workspace());
      scratches_.insert(layer->workspace().scratch.get());
    }
  }

  const Workspace& any_workspace() const { return **workspaces_.begin(); }

  // Fills a row of `counts` for each layer with its routes to each expert.
  void read_route_counts(int64_t* counts, size_t row_length) const {
    for (size_t index = 0; index < layers_.size(); ++index)
      layers_[index]->read_counts_by_expert(counts + index * row_length);
  }

  // Changes the layers' maps, after every call made so far and before any later one.
  void remap(std::span<const SlotChange> changes, cudaStream_t stream) {
    const auto locks = lock_all();
    for (const DeviceScratch* scratch : scratches_)
      check(cudaStreamWaitEvent(stream, scratch->last_call.get(), 0), "ordering a swap");
    while (!changes.empty()) {
      const auto part = changes.first(std::min<size_t>(changes.size(), Remapping::kMostChanges));
      Remapping remapping{};
      for (const auto& [layer, expert, slot] : part)
        remapping.changes[remapping.count++] = layers_[layer]->change_for(expert, slot);
      check(gpu::remap(remapping, stream), "swapping experts");
      for (const auto& [layer, expert, slot] : part) layers_[layer]->note_change(expert, slot);
      changes = changes.subspan(part.size());
    }
    for (const DeviceScratch* scratch : scratches_)
      check(cudaEventRecord(scratch->last_call.get(), stream), "ordering a swap");
  }

  // Starts copying experts into vacant slots, and numbers the copies from `number` on.
  // The copies wait for the latest `remap`, before which a kernel may still read their slots.
  void start(std::span<const SlotChange> uploads, int64_t number) {
    const auto locks = lock_all();
    for (const Workspace* workspace : workspaces_)
      check(cudaStreamWaitEvent(workspace->uploads.get(), workspace->scratch->last_call.get(), 0), "ordering copies");
    for (const auto& [layer, expert, slot] : uploads) {
      layers_[layer]->upload_expert(expert, slot);
      Event ended = new_event();
      check(cudaEventRecord(ended.get(), layers_[layer]->workspace().uploads.get()), "ordering copies");
      under_way_.push_back({number++, std::move(ended)});
    }
  }

  // Returns the number up to which every copy has ended, or -1.
  int64_t last_arrived() {
    for (; !under_way_.empty(); under_way_.pop_front()) {
      const cudaError_t status = cudaEventQuery(under_way_.front().ended.get());
      if (status != cudaErrorNotReady) check(status, "copying an expert");
      if (!succeeded(status)) break;
      last_arrived_ = under_way_.front().number;
    }
    return last_arrived_;
  }

  const int device;

 private:
  struct Upload {
    int64_t number;
    Event ended;
  };

  std::vector<std::unique_lock<std::mutex>> lock_all() const {
    std::vector<std::unique_lock<std::mutex>> locks;
    for (DeviceScratch* scratch : scratches_) locks.emplace_back(scratch->mutex);
    return locks;
  }

  const std::vector<Layer*> layers_;
  std::set<const Workspace*> workspaces_;
  std::set<DeviceScratch*> scratches_;  // usually one; being sorted, several are always locked in the same order
  std::deque<Upload> under_way_;
  int64_t last_arrived_ = -1;
};

}  // namespace moe::gpu
