#include "cuda/runtime/memory/resources.h"

#include <future>
#include <stdexcept>
#include <string>

#include "cuda/runtime/memory/sleep.h"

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

struct ContextFunctions {
  CUresult (*get)(CUcontext*);
  CUresult (*set)(CUcontext);
};

// Any call of the runtime may bind a context, so the first caller has these looked up on another thread.
const ContextFunctions& context_functions(int device) {
  const auto look_up = [device] {
    check(cudaSetDevice(device), "starting");
    const ContextFunctions found{reinterpret_cast<decltype(found.get)>(driver_function("cuCtxGetCurrent")),
                                 reinterpret_cast<decltype(found.set)>(driver_function("cuCtxSetCurrent"))};
    if (!found.get || !found.set) check(cudaErrorInsufficientDriver, "starting");
    return found;
  };
  static const ContextFunctions functions = std::async(std::launch::async, look_up).get();
  return functions;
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

void* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const cudaError_t status = cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr);
#else
  const cudaError_t status = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, nullptr);
#endif
  return succeeded(status) ? function : nullptr;
}

// Set even if it is current, since that binds its context to the thread. Every library has a CUDA runtime of its own,
// and the context is what they share.
OnDevice::OnDevice(int device) {
  context_functions(device).get(&previous_);
  check(cudaSetDevice(device), "selecting the GPU");
}

// Not with cudaSetDevice. A fresh thread reports device 0, and setting that would create a context there.
OnDevice::~OnDevice() {
  const ContextFunctions& functions = context_functions(0);
  CUcontext current = nullptr;
  if (functions.get(&current) != CUDA_SUCCESS || current != previous_) functions.set(previous_);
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
  void* start = allocate_releasable(bytes);
  if (bytes && !start) check(cudaMalloc(&start, bytes), ("allocating " + std::to_string(bytes >> 20) + " MiB").c_str());
  return start;
}

cudaError_t free_on_device(void* start) { return free_releasable(start) ? cudaSuccess : cudaFree(start); }

}  // namespace moe::gpu
