#pragma once

#include "cuda/runtime/hand_off/host_worker.h"
#include "cuda/runtime/hand_off/memory_operations.h"

namespace moe::gpu {

// How a stream rings and waits. In the order of WAYS in moe_plugin/backends/cuda/workspace.py.
enum class Way : int32_t { kAny, kMemoryOperations, kHostFunctions };

// The stream's side of the bell. A graph refers only to the bell and the worker, never to anything of one call's.
class Doorbell {
 public:
  Doorbell(HostWorker& worker, const MappedMemory& bell_memory, Way way);

  bool uses_host_functions() const { return way_ == Way::kHostFunctions; }

  void ring(cudaStream_t stream) const;
  // For a kernel that rings by itself. Null with host functions, which are for where the stream's own way fails.
  uint32_t* ready_for_kernels() const { return uses_host_functions() ? nullptr : reinterpret_cast<uint32_t*>(ready_); }
  // Waits for `done`, and clears it for the next request.
  void await(cudaStream_t stream) const;
  // Sets `done` from the GPU's side, for a wait on another stream that does not see the CPU's writes.
  void answer(cudaStream_t stream) const;
  // Holds another stream for as long as the CPU's share of a layer runs. It needs memory operations.
  void await_rest(cudaStream_t stream) const;

 private:
  HostWorker& worker_;
  const Way way_;
  const CUdeviceptr ready_, done_, is_resting_;
  const MemoryOperations operations_;
};

}  // namespace moe::gpu
