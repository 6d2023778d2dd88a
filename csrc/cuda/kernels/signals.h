// How a kernel tells the host that its writes are there. The tests replace this file with a model of it.
#pragma once

#include <cstdint>

namespace moe::gpu {

// The host and every other thread see this thread's earlier writes before its later ones.
__device__ __forceinline__ void fence_for_host() { __threadfence_system(); }

__device__ __forceinline__ void signal_host(uint32_t* flag, uint32_t value) {
  fence_for_host();
  *static_cast<volatile uint32_t*>(flag) = value;
}

__device__ __forceinline__ void await_host(const uint32_t* flag) {
  while (!*static_cast<const volatile uint32_t*>(flag)) {
  }
}

}  // namespace moe::gpu
