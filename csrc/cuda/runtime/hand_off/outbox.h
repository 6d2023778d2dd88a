// The buffer through which the CPU's share of a layer returns to the GPU.
#pragma once

#include "cuda/runtime/memory/pinned_memory.h"

namespace moe::gpu {

// Pinned memory in which the CPU leaves its share. After a failure it holds NaN for good, so no kernel needs a flag
// that tells of one.
//
// A thread that was given up for stuck may wake and write on. So the CPU writes through a second mapping of the pinned
// pages, which a failure replaces with pages that nobody reads. Without a second mapping, each share is copied.
// No method makes a CUDA call, and `publish` and `fill_with_nan` must not run at the same time.
class Outbox {
 public:
  explicit Outbox(size_t bytes);

  float* for_cpu() const { return static_cast<float*>(for_cpu_.get()); }
  float* for_gpu() const { return pinned_.on_device(pinned_.on_host<float>()); }

  // Lets the GPU see that many of the bytes that the CPU has written.
  void publish(size_t bytes) const;
  // Fills the buffer with NaN, which no later write of the CPU undoes.
  void fill_with_nan();

 private:
  class File;
  Outbox(size_t bytes, const File& file);

  const size_t bytes_;
  MappedMemory pinned_;
  const bool is_shared_;
  Mapping for_cpu_;
  bool holds_nan_ = false;
};

}  // namespace moe::gpu
