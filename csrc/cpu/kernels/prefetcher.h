// Software prefetching of the weights that a kernel is about to read.
#pragma once

#include "cpu/kernel_tables.h"

namespace moe {

// __builtin_prefetch's locality for ReadAhead::kIntoL1. A tier may keep such weights out of the outer caches.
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

  // Prefetches the next `bytes_per_tick` bytes.
  MOE_INLINE void tick() {
    wrap();
    pending_bytes_ += rate_;
    while (pending_bytes_ > 0) {
      __builtin_prefetch(reinterpret_cast<void*>(at_));
      pending_bytes_ -= kLine;
      at_ += kLine;
    }
  }

  // Does the same in several streams, each `stride` bytes after the one before. `bytes` is a constant of at least the
  // rate: asking for a line twice costs less than the loop above would.
  template <int kStreams>
  MOE_INLINE void tick(ReadAhead way, int bytes, size_t stride) {
    if (way == ReadAhead::kIntoL1) ask<kStreams, MOE_STREAMING_LOCALITY>(bytes, stride);
    if (way == ReadAhead::kIntoL2 || way == ReadAhead::kSideBySide) ask<kStreams, 2>(bytes, stride);
  }

  // Prefetches the same line of several streams into L2.
  static MOE_INLINE void ask_for_line(int line, const uint8_t* first, int streams, size_t stride) {
    MOE_ROLLED
    for (int stream = 0; stream < streams; ++stream)
      __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(first) + stream * stride + kLine * line), 0, 2);
  }

 private:
  template <int kStreams, int kLocality>
  MOE_INLINE void ask(int bytes, size_t stride) {
    wrap();
    MOE_UNROLL
    for (int offset = 0; offset < bytes; offset += kLine) {
      MOE_UNROLL
      for (int stream = 0; stream < kStreams; ++stream)
        __builtin_prefetch(reinterpret_cast<void*>(at_ + stream * stride + offset), 0, kLocality);
    }
    at_ += rate_;
  }

  // Moves on to the next range at the end of the first.
  MOE_INLINE void wrap() {
    if (__builtin_expect(at_ < end_, 1)) return;
    at_ += next_ - end_;
    end_ = UINTPTR_MAX;
  }

  static constexpr int kLine = 64;
  uintptr_t at_, end_, next_;
  int rate_;
  int pending_bytes_ = 0;
};

}  // namespace moe
