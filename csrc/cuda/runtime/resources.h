// CUDA's errors as exceptions, and its resources as objects.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <type_traits>

namespace moe::gpu {

// `doing` completes "CUDA failed while".
void check(cudaError_t status, const char* doing);

// For an error that has a way round. CUDA would otherwise report it again.
bool succeeded(cudaError_t status);

bool is_capturing(cudaStream_t stream);

class OnDevice {
 public:
  explicit OnDevice(int device);
  OnDevice(const OnDevice&) = delete;
  ~OnDevice();

 private:
  int device_, previous_;
};

template <auto kRelease>
struct Releasing {
  void operator()(auto handle) const { succeeded(kRelease(handle)); }
};

template <class Handle, auto kRelease>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Releasing<kRelease>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
template <class T>
using DeviceArray = Owned<T*, cudaFree>;
using Registration = Owned<void*, cudaHostUnregister>;

Stream new_stream();
Event new_event();
void* allocate_on_device(size_t bytes);

template <class T>
DeviceArray<T> device_array(size_t count) {
  return DeviceArray<T>(static_cast<T*>(allocate_on_device(count * sizeof(T))));
}

// Pins exactly these bytes. Null if the system refuses.
Registration pin(void* start, size_t bytes, unsigned flags);

// Pinned host memory that kernels can reach.
class MappedMemory {
 public:
  explicit MappedMemory(size_t bytes);

  template <class T>
  T* on_host() const {
    return static_cast<T*>(own_ ? own_.get() : drivers_.get());
  }
  // The device's address for a place in it.
  template <class T>
  T* on_device(T* place) const {
    return reinterpret_cast<T*>(device_start_ + (reinterpret_cast<uint8_t*>(place) - on_host<uint8_t>()));
  }

 private:
  std::unique_ptr<void, void (*)(void*)> own_;
  Registration registration_;
  Owned<void*, cudaFreeHost> drivers_;
  uint8_t* device_start_;
};

}  // namespace moe::gpu
