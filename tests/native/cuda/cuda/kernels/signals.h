// A model of csrc/cuda/kernels/signals.h. A kernel's threads take turns on one of the host's, so only the flag needs an
// order, and TSan reports whatever is written after it.
#pragma once

#include <cstdint>

namespace moe::gpu {

inline void fence_for_host() {}
inline void signal_host(uint32_t* flag, uint32_t value) { __atomic_store_n(flag, value, __ATOMIC_RELEASE); }

// Its reads are not counted as traffic on the bus.
__attribute__((noinline, no_sanitize("address", "kernel-address"))) inline void await_host(const uint32_t* flag) {
  while (!__atomic_load_n(flag, __ATOMIC_ACQUIRE)) {
  }
}

}  // namespace moe::gpu
