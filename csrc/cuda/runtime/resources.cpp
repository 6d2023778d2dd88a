#include "cuda/runtime/resources.h"

#include <unistd.h>

#include <cstdlib>
#include <stdexcept>
#include <string>

#include "formats/layout.h"

namespace moe::gpu {
namespace {

const char* remedy(cudaError_t status) {
  switch (status) {
    case cudaErrorMemoryAllocation:
      return "Put fewer experts on the GPU, or free some of its memory.";
    case cudaErrorInsufficientDriver:
      return "Install a newer NVIDIA driver, or point CUDACXX at the nvcc of a CUDA release that it supports.";
    default:
      return "Run `moe-plugin selftest --device cuda` to check this GPU.";
  }
}

}  // namespace

bool succeeded(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
  return status == cudaSuccess;
}

void check(cudaError_t status, const char* doing) {
  if (succeeded(status)) return;
  throw std::runtime_error(std::string("CUDA failed while ") + doing + ": " + cudaGetErrorString(status) + ". " +
                           remedy(status));
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(stream, &status), "examining the stream");
  return status != cudaStreamCaptureStatusNone;
}

// Set even if it is current, since that binds its context to the thread. Every library has a CUDA runtime of its own,
// and the context is what they share.
OnDevice::OnDevice(int device) : device_(device) {
  check(cudaGetDevice(&previous_), "starting");
  check(cudaSetDevice(device), "selecting the GPU");
}

OnDevice::~OnDevice() {
  if (previous_ != device_) succeeded(cudaSetDevice(previous_));
}

Stream new_stream() {
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return Stream(stream);
}

Event new_event() {
  cudaEvent_t event;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  return Event(event);
}

void* allocate_on_device(size_t bytes) {
  void* start = nullptr;
  if (bytes) check(cudaMalloc(&start, bytes), ("allocating " + std::to_string(bytes >> 20) + " MiB").c_str());
  return start;
}

Registration pin(void* start, size_t bytes, unsigned flags) {
  return Registration(succeeded(cudaHostRegister(start, bytes, flags)) ? start : nullptr);
}

// Whole pages, since two registrations may not share one.
MappedMemory::MappedMemory(size_t bytes)
    : own_(std::aligned_alloc(getpagesize(), round_up<size_t>(bytes, getpagesize())), std::free) {
  if (own_) registration_ = pin(own_.get(), bytes, cudaHostRegisterMapped);
  if (!registration_) {
    own_.reset();
    void* start;
    if (!succeeded(cudaHostAlloc(&start, bytes, cudaHostAllocMapped))) {
      throw std::runtime_error("the system refused " + std::to_string(bytes >> 20) +
                               " MiB of pinned memory; free some RAM, or raise the limit (ulimit -l)");
    }
    drivers_.reset(start);
  }
  void* mapped;
  check(cudaHostGetDevicePointer(&mapped, on_host<void>(), 0), "mapping host memory");
  device_start_ = static_cast<uint8_t*>(mapped);
}

}  // namespace moe::gpu
