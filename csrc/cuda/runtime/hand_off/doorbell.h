// How a stream signals the CPU that a request is ready, and waits for its answer.
#pragma once

#include "cuda/runtime/hand_off/host_worker.h"
#include "cuda/runtime/hand_off/memory_operations.h"

namespace moe::gpu {

// What a stream uses to signal and to wait. Stream memory operations are faster, but some drivers cannot replay them.
enum class HandOffMethod { kMemoryOperations, kHostFunctions };

// Enqueues a stream's writes to the flags of a Bell, and its waits for them. A graph refers only to the bell and the
// worker, never to anything that belongs to one call.
class Doorbell {
 public:
  Doorbell(HostWorker& worker, const MappedMemory& bell_memory, HandOffMethod method);

  bool uses_host_functions() const { return method_ == HandOffMethod::kHostFunctions; }

  // Sets `ready`, which starts the CPU's share.
  void ring(cudaStream_t stream) const;
  // Returns the address of `ready`, for a kernel that sets it itself. It is null with host functions, which are used
  // where flags that the GPU writes or waits for do not work.
  uint32_t* ready_for_kernels() const { return uses_host_functions() ? nullptr : reinterpret_cast<uint32_t*>(ready_); }
  // Waits for `done`, and clears it for the next request.
  void await(cudaStream_t stream) const;
  // Sets `done` from the GPU's side, for a wait on another stream that does not see the CPU's writes.
  void answer(cudaStream_t stream) const;
  // Holds another stream for as long as the CPU's share of a layer runs. It needs memory operations.
  void await_idle_cpu(cudaStream_t stream) const;

 private:
  HostWorker& worker_;
  const HandOffMethod method_;
  const CUdeviceptr ready_, done_, is_cpu_idle_;
  const MemoryOperations operations_;
};

}  // namespace moe::gpu
