// The one GPU: its kernels, its streams and its first fault.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <mutex>

#include "executable.h"

namespace ptx {

using Work = std::function<void()>;
using Graph = std::vector<Work>;

// The PTX of one of nvcc's object files. It is parsed when a kernel is first needed.
struct Binary {
  std::string_view bytes;
  std::optional<Module> module;
};

// A kernel, as nvcc's host code registers it.
struct Function {
  Binary* binary;
  std::string name;
  std::unique_ptr<Executable> executable;
  std::optional<size_t> allowed_dynamic_shared_bytes;

  // Returns its executable, which is made on the first call.
  Executable& load();
};

// A stream runs each piece of work at once, in the caller's thread, unless it is capturing.
struct Device {
  std::recursive_mutex mutex;  // for these fields and for global memory. No wait or host function holds it.
  std::map<const void*, Function> functions;  // by the address of their stub on the host
  std::map<cudaStream_t, Graph> captures;
  std::string fault;  // as on a GPU, it fails every later call

  cudaError_t status();
  // Runs the work unless there has been a fault, and records one that it throws.
  cudaError_t attempt(const Work& work);
  cudaError_t enqueue(cudaStream_t stream, const Work& work);

  cudaError_t allow_dynamic_shared_memory(const void* stub, size_t bytes);
  cudaError_t launch(const void* stub, const cudaLaunchConfig_t& config, void** arguments);
};

// Never destroyed, since other libraries call CUDA while the process exits.
inline Device& device = *new Device;

}  // namespace ptx
