// Asynchronous copies to the GPU from memory that is not pinned.
#pragma once

#include "cuda/runtime/memory/pinned_memory.h"
#include "cuda/runtime/streaming/pacer.h"

namespace moe::gpu {

// A little pinned memory, through which experts that are not pinned reach the GPU. CUDA would copy them too, but would
// hold the calling thread meanwhile. Here host functions fill some parts while the GPU empties others.
class Ring {
 public:
  explicit Ring(size_t bytes);

  // Enqueues a copy, and waits for nothing. `from` must last, unchanged, until `stream` has come this far.
  // With a pacer, each part is filled and emptied only while the CPU is idle.
  void copy(uint8_t* to, const uint8_t* from, size_t bytes, cudaStream_t stream, const Pacer* pacer = nullptr);

 private:
  static constexpr int kParts = 4;

  struct Part {
    Event filled = new_event();
    Event emptied = new_event();
  };

  const size_t part_bytes_;
  const MappedMemory memory_;
  const Stream fills_ = new_stream();
  Part parts_[kParts];
  int next_ = 0;
};

}  // namespace moe::gpu
