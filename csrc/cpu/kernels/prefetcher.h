#pragma once

#include "formats/layout.h"

namespace moe {

// __builtin_prefetch's locality for weights that are used at once. A tier may keep them out of the outer caches.
#ifndef MOE_STREAMING_LOCALITY
#define MOE_STREAMING_LOCALITY 3
#endif

// Runs ahead of a kernel at a steady rate, to the end of one range and on into the next. Prefetches cannot fault.
class Prefetcher {
 public:
  Prefetcher(const uint8_t* range, size_t bytes, const uint8_t* next_range, size_t lead, int bytes_per_tick)
      : at_(uintptr_t(range) + lead),
        end_(uintptr_t(range) + bytes),
        next_(uintptr_t(next_range)),
        rate_(bytes_per_tick) {}

  // With several streams, each is `stride` bytes after the one before.
  template <int kStreams, int kLocality = 3>
  MOE_INLINE void tick(size_t stride) {
    if (__builtin_expect(at_ >= end_, 0)) {
      at_ = next_;
      end_ = UINTPTR_MAX;
    }
    for (owed_ += rate_; owed_ > 0; owed_ -= kLine, at_ += kLine) {
      MOE_UNROLL
      for (int stream = 0; stream < kStreams; ++stream)
        __builtin_prefetch(reinterpret_cast<void*>(at_ + stream * stride), 0, kLocality);
    }
  }

 private:
  static constexpr int kLine = 64;
  uintptr_t at_, end_, next_;
  int rate_, owed_ = 0;
};

}  // namespace moe
