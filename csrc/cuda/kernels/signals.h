// How a kernel tells the host that its writes are there. The tests replace this file with a model of it.
#pragma once

#include <cstdint>

namespace moe::gpu {

// Makes the host and every other thread see this thread's earlier writes before its later ones.
__device__ __forceinline__ void fence_for_host() { __threadfence_system(); }

// Writes the flag, after this thread's earlier writes.
__device__ __forceinline__ void signal_host(uint32_t* flag, uint32_t value) {
  fence_for_host();
  *static_cast<volatile uint32_t*>(flag) = value;
}

// Spins until the host has set the flag.
__device__ __forceinline__ void await_host(const uint32_t* flag) {
  while (!*static_cast<const volatile uint32_t*>(flag)) {
  }
}

}  // namespace moe::gpu
