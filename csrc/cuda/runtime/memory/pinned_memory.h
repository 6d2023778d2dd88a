// Host memory that the GPU can reach.
#pragma once

#include "cuda/runtime/memory/resources.h"

namespace moe::gpu {

// The deleter of a Mapping.
struct Unmapping {
  size_t bytes;
  void operator()(void* start) const;
};
using Mapping = std::unique_ptr<void, Unmapping>;

// Returns zeroed pages, which are those of the file if there is one, or null if the system refuses.
Mapping map_pages(size_t bytes, int file = -1);

// The deleter of a Registration.
struct Unpinning {
  size_t bytes;
  void operator()(void* start) const;
};
using Registration = std::unique_ptr<void, Unpinning>;

// Pins exactly these bytes, which must have their pages to themselves. Returns null if the system refuses.
// A forked child lacks those pages, since the kernel would have to copy every one that is pinned.
Registration pin(void* start, size_t bytes, unsigned flags);

// Pinned memory that kernels can reach.
class MappedMemory {
 public:
  // Pins fresh pages, or those of the file, unless the driver refuses to pin those and provides its own.
  explicit MappedMemory(size_t bytes, int file = -1);

  // Returns whether the driver provided the memory, which then is not the file's.
  bool is_the_drivers() const { return bool(driver_memory_); }

  template <class T>
  T* on_host() const {
    return static_cast<T*>(pages_ ? pages_.get() : driver_memory_.get());
  }
  // Returns the device's address for a place in it.
  template <class T>
  T* on_device(T* place) const {
    return reinterpret_cast<T*>(device_start_ + (reinterpret_cast<uint8_t*>(place) - on_host<uint8_t>()));
  }

 private:
  Mapping pages_;
  Registration registration_;
  Owned<void*, cudaFreeHost> driver_memory_;
  uint8_t* device_start_;
};

}  // namespace moe::gpu
