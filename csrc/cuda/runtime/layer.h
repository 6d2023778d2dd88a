#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "cuda/kernels/remapping.h"
#include "cuda/runtime/workspace.h"

namespace moe::gpu {

struct CudaLayerSpec {
  Workspace* workspace;
  Computation computation;
  const PackedExperts* to_upload;  // has the GPU's experts. It may be freed afterwards.
  const int32_t* uploaded_slots;   // where it has each
  int32_t device_experts;
  const HostLayer* on_host;                  // the CPU's experts, or null
  const int32_t *device_slots, *host_slots;  // by expert id, or -1
  const CodecKernels* kernels[3];  // by Role; null for the gate of ungated experts, and for all if none runs here
  int32_t codebook_bytes[3];
  int32_t awake_microseconds;  // of the CPU's threads, after its share
  bool is_pipelined;           // or many tokens take the plain kernel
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

  // All of the CPU's experts, or none if the system refuses. The caller holds the workspace's mutex.
  bool pin_experts();
  void unpin_experts();

  const CodecKernels* kernels(Role role) const { return kernels_[role]; }
  const Projection& projection(Role role) const { return projections_[role]; }
  size_t expert_bytes() const { return expert_bytes_; }
  int experts_per_load() const { return workspace_.spec.load_bytes / expert_bytes_; }
  const uint8_t* bank() const { return bank_.get(); }

  SlotMap device_map() const { return {device_slots_.get(), workspace_.spec.experts, 0, device_experts_}; }
  SlotMap host_map() const { return {host_slots_.get(), workspace_.spec.experts, 0, on_host_->experts.slots}; }
  std::span<const int32_t> host_slots() const { return host_slots_on_host_; }

  // One of the CPU's, on the workspace's stream for copies.
  void copy_expert(int slot, uint8_t* to) const;
  // As many bytes, from that place in the CPU's banks, whatever is there.
  void copy_bank(int place, uint8_t* to) const;
  // Gives experts that are held in a cache back to it, once that stream has come this far.
  void release_after_copies(const std::vector<int>& slots) const;

  RouteCounts route_counts() const;
  void count_streamed(int routes) const { streamed_routes_ += routes; }
  // Those of RouteCounts, and then the streamed routes.
  void read_route_counts(int64_t* counts) const;
  void read_counts_by_expert(int64_t* counts) const { read_counts(counts, workspace_.spec.experts); }

  // Swaps, for a layer whose every expert the CPU has. The caller holds the workspace's mutex.
  Remapping::Change change_for(int expert, int slot) const;
  void note_change(int expert, int slot) { host_slots_on_host_[expert] = slot == kNoSlot ? expert : kNoSlot; }
  // Into a slot that no map names, on the workspace's stream for uploads. A piece starts only while the CPU rests.
  void upload_expert(int expert, int slot) const;
  // After sleep, copies each slot's expert again, from RAM or the store, and waits. A vacant slot has kNoSlot.
  void refill(const int32_t* experts) const;
  // From elsewhere on the GPU, into the slot of another.
  void admit(const uint8_t* from, int expert, int evicted, int slot, cudaStream_t stream);

 private:
  template <class T>
  DeviceArray<T> upload(const T* values, size_t count) const;
  void copy_from(const PackedExperts& from, int slot, uint8_t* to, Ring* through) const;
  int route_counts_size() const { return workspace_.spec.experts + RouteCounts::kTotals; }
  void read_counts(int64_t* counts, int size) const;
  void start_counting();
  void describe(const CudaLayerSpec& spec, Role role);

  Workspace& workspace_;
  Computation computation_;
  const HostLayer* on_host_;
  std::vector<int32_t> host_slots_on_host_;
  int device_experts_, awake_microseconds_;
  bool is_pipelined_;
  size_t expert_bytes_ = 0;
  const CodecKernels* kernels_[3] = {};
  Projection projections_[3] = {};
  mutable std::atomic<uint64_t> streamed_routes_{0};

  // Before the device memory, since freeing that waits for the work that uses these.
  std::optional<MappedMemory> counts_on_host_;  // with no pinned memory at all, nothing is counted
  std::vector<Registration> registrations_;
  DeviceArray<uint8_t> bank_, codebooks_[3];
  DeviceArray<StripOffsets> strips_[3];
  DeviceArray<int32_t> device_slots_, host_slots_;
  DeviceArray<RouteCounts::Count> counts_;
};

}  // namespace moe::gpu
