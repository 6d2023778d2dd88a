// The scratch memory of a call, which experts and linear layers use alike.
#pragma once

#include "common/base.h"
#include "cpu/runtime/pages.h"

namespace moe {

// Memory for what all threads of a call share, and for what each has to itself.
struct CallMemory {
  Scratch shared, by_thread;
};

// Each thread's part of a Scratch: some bytes for its kernel, and then some floats.
class ThreadScratch {
 public:
  ThreadScratch() = default;
  ThreadScratch(Scratch& memory, int threads, size_t kernel_bytes, size_t floats)
      : threads_(threads),
        kernel_bytes_(kernel_bytes),
        used_bytes_(round_up(kernel_bytes + floats * sizeof(float), kPageBytes)),
        start_(memory.at_least(threads * used_bytes_)),
        stride_(memory.size() / threads / kPageBytes * kPageBytes) {}

  uint8_t* for_kernel(int thread) const { return start_ + thread * stride_; }
  float* floats(int thread) const { return reinterpret_cast<float*>(for_kernel(thread) + kernel_bytes_); }

  // Fills every thread's part with NaN.
  void poison() const {
    for (int thread = 0; thread < threads_; ++thread) std::memset(for_kernel(thread), 0xff, used_bytes_);
  }

 private:
  static constexpr size_t kPageBytes = 4096;

  int threads_ = 0;
  size_t kernel_bytes_ = 0;
  size_t used_bytes_ = 0;
  uint8_t* start_ = nullptr;
  // The parts are spread over all of the memory, so that each thread keeps the pages that it has placed on its node.
  size_t stride_ = 0;
};

}  // namespace moe
