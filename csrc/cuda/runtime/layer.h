// One layer's experts on a CUDA device.
#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "common/route_totals.h"
#include "cuda/kernels/remapping.h"
#include "cuda/runtime/workspace.h"

namespace moe::gpu {

// What Python gives to make a Layer.
struct CudaLayerSpec {
  Workspace* workspace;
  Computation computation;
  const PackedExperts* to_upload;  // has the GPU's experts. It may be freed afterwards.
  const int32_t* uploaded_slots;   // by slot on the GPU: that expert's slot in `to_upload`
  int32_t device_experts;
  const HostLayer* on_host;                  // the CPU's experts, or null
  const int32_t *device_slots, *host_slots;  // by expert id, or -1
  const CodecKernels* kernels[3];  // by Role; null for the gate of ungated experts, and for all if none runs here
  int32_t codebook_bytes[3];
  int32_t awake_microseconds;  // for which the CPU's threads stay awake after its share
  bool is_pipelined;           // whether many tokens take the pipelined kernel, and not the plain one
};

// A layer's experts on the GPU, and the maps that divide routes between it and the CPU. An expert is the same bytes
// on both sides.
class Layer {
 public:
  explicit Layer(const CudaLayerSpec& spec);

  Workspace& workspace() const { return workspace_; }
  const Computation& computation() const { return computation_; }
  const HostLayer* on_host() const { return on_host_; }
  int awake_microseconds() const { return awake_microseconds_; }
  bool is_pipelined() const { return is_pipelined_; }

  // Pins all of the CPU's experts, or returns false and pins none. The caller holds the scratch's mutex.
  bool pin_experts();
  void unpin_experts();

  const CodecKernels* kernels(Role role) const { return kernels_[role]; }
  const Projection& projection(Role role) const { return projections_[role]; }
  size_t expert_bytes() const { return expert_bytes_; }
  // Returns how many experts fit in one buffer for streaming.
  int experts_per_load() const { return workspace_.spec.load_bytes / expert_bytes_; }
  const uint8_t* bank() const { return bank_.get(); }

  // Return the maps from an expert's id to its slot on the GPU and on the CPU. Both lie in the GPU's memory.
  SlotMap device_map() const { return {device_slots_.get(), workspace_.spec.experts, 0, device_experts_}; }
  SlotMap host_map() const { return {host_slots_.get(), workspace_.spec.experts, 0, on_host_->experts.slots}; }
  // Returns the host's copy of `host_map`.
  std::span<const int32_t> host_slots() const { return host_slots_on_host_; }

  // Copies one of the CPU's experts to the GPU, on the workspace's stream for copies.
  void copy_expert(int slot, uint8_t* to) const;
  // Copies an expert's worth of bytes from that place in the CPU's banks, whatever is there. It is for timing.
  void copy_bank(int place, uint8_t* to) const;
  // Releases the holds on these experts of a store, once the copies that are enqueued so far have ended.
  void release_after_copies(const std::vector<int>& slots) const;

  RouteCounts route_counts() const;
  void count_streamed(int routes) const { streamed_routes_ += routes; }
  RouteTotals route_totals() const;
  void read_counts_by_expert(int64_t* counts) const;

  // The rest is for swaps, in a layer whose every expert the CPU has. The caller holds the scratch's mutex.

  // Returns the change of the GPU's maps that gives the expert that slot, or with kNoSlot returns it to the CPU.
  Remapping::Change change_for(int expert, int slot) const;
  // Makes the same change in the host's copy of its map.
  void note_change(int expert, int slot) { host_slots_on_host_[expert] = slot == kNoSlot ? expert : kNoSlot; }
  // Copies an expert into a slot that no map names, on the workspace's stream for uploads. A piece starts only while
  // the CPU is idle.
  void upload_expert(int expert, int slot) const;
  // Copies each slot's expert again after sleep, from RAM or the store, and waits. A vacant slot has kNoSlot.
  void refill(const int32_t* experts) const;
  // Copies an expert from elsewhere on the GPU into the slot of the evicted one, and changes the maps.
  void admit(const uint8_t* from, int expert, int evicted, int slot, cudaStream_t stream);

 private:
  template <class T>
  DeviceArray<T> upload(const T* values, size_t count) const;
  void copy_from(const PackedExperts& from, int slot, uint8_t* to, Ring* through) const;
  int route_counts_size() const { return workspace_.spec.experts + RouteCounts::kTotals; }
  // Returns one of the counts of RouteCounts, as the GPU last copied it to the host.
  int64_t count_at(int index) const;
  void start_counting();
  void describe(const CudaLayerSpec& spec, Role role);

  Workspace& workspace_;
  Computation computation_;
  const HostLayer* on_host_;
  std::vector<int32_t> host_slots_on_host_;
  int device_experts_;
  int awake_microseconds_;
  bool is_pipelined_;
  size_t expert_bytes_ = 0;
  const CodecKernels* kernels_[3] = {};
  Projection projections_[3] = {};
  mutable std::atomic<int64_t> streamed_routes_{0};

  // These come before the device memory, since freeing that waits for the work that uses these.
  std::optional<MappedMemory> counts_on_host_;  // with no pinned memory at all, nothing is counted
  std::vector<Registration> registrations_;
  DeviceArray<uint8_t> bank_, codebooks_[3];
  DeviceArray<StripOffsets> strips_[3];
  DeviceArray<int32_t> device_slots_, host_slots_;
  DeviceArray<RouteCounts::Count> counts_;
};

}  // namespace moe::gpu
