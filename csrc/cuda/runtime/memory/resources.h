// CUDA's errors as exceptions, and its resources as objects.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <type_traits>

namespace moe::gpu {

// Throws, with the cause and a remedy, unless the status is success. `doing` completes "CUDA failed while".
void check(cudaError_t status, const char* doing);

// Returns whether the status is success, for errors that the caller can handle. It clears the error, which CUDA would
// otherwise report again.
bool succeeded(cudaError_t status);

bool is_capturing(cudaStream_t stream);

// Returns a function of the driver, or null if the driver lacks it. It is found through the runtime, so that building
// needs no driver.
void* driver_function(const char* name);

// Makes the device current while it lives. It then leaves the thread as it found it: with another context, or none.
class OnDevice {
 public:
  explicit OnDevice(int device);
  OnDevice(const OnDevice&) = delete;
  ~OnDevice();

 private:
  CUcontext previous_ = nullptr;
};

// The deleter of an Owned.
template <auto kRelease>
struct Releasing {
  void operator()(auto handle) const { succeeded(kRelease(handle)); }
};

// A CUDA handle that is released with `kRelease`.
template <class Handle, auto kRelease>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Releasing<kRelease>>;

// Frees what `allocate_on_device` returned. It waits for the device first.
cudaError_t free_on_device(void* start);

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
template <class T>
using DeviceArray = Owned<T*, free_on_device>;

Stream new_stream();
Event new_event();
void* allocate_on_device(size_t bytes);

template <class T>
DeviceArray<T> device_array(size_t count) {
  return DeviceArray<T>(static_cast<T*>(allocate_on_device(count * sizeof(T))));
}

}  // namespace moe::gpu
