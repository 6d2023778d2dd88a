#pragma once

#include <cuda.h>

#include "cuda/runtime/host_worker.h"
#include "cuda/runtime/resources.h"

namespace moe::gpu {

// The stream's side of the bell: memory operations where they can be captured and replayed, or else host functions.
// Either way a graph refers only to the bell and the worker, never to anything that belongs to one call.
class Doorbell {
 public:
  Doorbell(HostWorker& worker, const MappedMemory& bell_memory);

  bool uses_host_functions() const { return !write_; }

  void clear(cudaStream_t stream) const;
  void ring(cudaStream_t stream) const;
  void await(cudaStream_t stream) const;

 private:
  using MemoryOperation = CUresult (*)(CUstream, CUdeviceptr, cuuint32_t, unsigned);

  static MemoryOperation find(const char* name);
  bool survives_replay() const;

  HostWorker& worker_;
  CUdeviceptr ready_, done_;
  MemoryOperation write_, wait_;
};

}  // namespace moe::gpu
