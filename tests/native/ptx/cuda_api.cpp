// The part of CUDA's runtime library and driver that the back end and nvcc's host code call.
#include <cuda.h>

#include <chrono>
#include <cstring>
#include <thread>

#include "device.h"
#include "memory/global_memory.h"

namespace {

using namespace std::chrono_literals;
using ptx::device;
using ptx::global_memory;
using ptx::Graph;

// The start of a fat binary, and what nvcc wraps it in for __cudaRegisterFatBinary.
struct FatBinaryHeader {
  uint32_t magic;
  uint16_t version;
  uint16_t header_bytes;
  uint64_t content_bytes;
};

struct FatBinaryWrapper {
  int32_t magic;
  int32_t version;
  const FatBinaryHeader* header;
};

thread_local cudaLaunchConfig_t pushed_config;  // between <<< and >>>

uint8_t* on_host(const void* address, size_t bytes) {
  const std::lock_guard lock(device.mutex);
  return global_memory.find(reinterpret_cast<uint64_t>(address), bytes);
}

volatile uint32_t& flag_at(CUdeviceptr address) {
  ptx::require_aligned(address, sizeof(uint32_t));
  return *reinterpret_cast<uint32_t*>(on_host(reinterpret_cast<void*>(address), sizeof(uint32_t)));
}

void wait_until_equal(const volatile uint32_t& flag, uint32_t value) {
  const auto deadline = std::chrono::steady_clock::now() + 1min;
  while (flag != value) {
    if (std::chrono::steady_clock::now() > deadline) throw ptx::Fault("a stream has waited a minute for a flag");
    std::this_thread::sleep_for(100us);
  }
}

void run_memory_operation(const CUstreamBatchMemOpParams& operation) {
  const auto& write = operation.writeValue;
  const auto& wait = operation.waitValue;
  if (operation.operation == CU_STREAM_MEM_OP_WRITE_VALUE_32 && write.flags == CU_STREAM_WRITE_VALUE_DEFAULT) {
    flag_at(write.address) = write.value;
  } else if (operation.operation == CU_STREAM_MEM_OP_WAIT_VALUE_32 && wait.flags == CU_STREAM_WAIT_VALUE_EQ) {
    wait_until_equal(flag_at(wait.address), wait.value);
  } else {
    throw ptx::Fault("unsupported stream memory operation");
  }
}

CUresult batch_memory_operations(CUstream stream, unsigned count, CUstreamBatchMemOpParams* first, unsigned) {
  const std::vector operations(first, first + count);
  const cudaError_t status = device.enqueue(stream, [=] { std::ranges::for_each(operations, run_memory_operation); });
  return status == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}

CUresult get_context(CUcontext* context) {
  *context = nullptr;
  return CUDA_SUCCESS;
}

CUresult set_context(CUcontext) { return CUDA_SUCCESS; }

void* driver_function(std::string_view name) {
  if (name == "cuCtxGetCurrent") return reinterpret_cast<void*>(get_context);
  if (name == "cuCtxSetCurrent") return reinterpret_cast<void*>(set_context);
  if (name == "cuStreamBatchMemOp") return reinterpret_cast<void*>(batch_memory_operations);
  return nullptr;
}

// Makes a stream or an event, which needs only an address of its own.
template <class Handle>
cudaError_t create(Handle* handle) {
  *handle = reinterpret_cast<Handle>(new char);
  return cudaSuccess;
}

template <class Object>
cudaError_t destroy(void* handle) {
  delete static_cast<Object*>(handle);
  return cudaSuccess;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// What nvcc's host code calls.

void** __cudaRegisterFatBinary(void* wrapper) {
  const FatBinaryHeader* header = static_cast<FatBinaryWrapper*>(wrapper)->header;
  const char* content = reinterpret_cast<const char*>(header) + header->header_bytes;
  return reinterpret_cast<void**>(new ptx::Binary{{content, header->content_bytes}});
}

void __cudaRegisterFunction(void** binary, const char* stub, char*, const char* name, int, void*, void*, void*, void*,
                            int*) {
  const std::lock_guard lock(device.mutex);
  device.functions[stub] = {reinterpret_cast<ptx::Binary*>(binary), name};
}

void __cudaRegisterVar() {}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return 1; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pushed_config = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = pushed_config.gridDim;
  *block = pushed_config.blockDim;
  *shared_bytes = pushed_config.dynamicSmemBytes;
  *stream = pushed_config.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                               cudaStream_t stream) {
  return cudaLaunchKernel(stub, grid, block, arguments, shared_bytes, stream);
}

// Launches.

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                             cudaStream_t stream) {
  return device.launch(stub, {grid, block, shared_bytes, stream}, arguments);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub, void** arguments) {
  if (config->numAttrs != 0) return cudaErrorNotSupported;
  return device.launch(stub, *config, arguments);
}

cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaErrorNotSupported;
  return device.allow_dynamic_shared_memory(stub, value);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return device.enqueue(stream, [=] { function(data); });
}

// Memory.

cudaError_t cudaMalloc(void** start, size_t bytes) {
  const std::lock_guard lock(device.mutex);
  *start = reinterpret_cast<void*>(global_memory.allocate(bytes));
  return cudaSuccess;
}

cudaError_t cudaFree(void* start) {
  const std::lock_guard lock(device.mutex);
  global_memory.free(reinterpret_cast<uint64_t>(start));
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned) {
  const std::lock_guard lock(device.mutex);
  global_memory.map(start, bytes);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* start) {
  const std::lock_guard lock(device.mutex);
  global_memory.unmap(start);
  return cudaSuccess;
}

// The back end asks for these two only where registering fails, and here it never does.
cudaError_t cudaHostAlloc(void**, size_t, unsigned) { return cudaErrorNotSupported; }
cudaError_t cudaFreeHost(void*) { return cudaErrorNotSupported; }

cudaError_t cudaHostGetDevicePointer(void** mapped, void* start, unsigned) {
  *mapped = reinterpret_cast<void*>(ptx::GlobalMemory::mapped_address(start));
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  if (bytes == 0) return device.status();
  const bool is_to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
  const bool is_from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  return device.enqueue(stream, [=] {
    std::memcpy(is_to_device ? on_host(to, bytes) : to, is_from_device ? on_host(from, bytes) : from, bytes);
  });
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t stream) {
  if (bytes == 0) return device.status();
  return device.enqueue(stream, [=] { std::memset(on_host(to, bytes), byte, bytes); });
}

// Graphs.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  const std::lock_guard lock(device.mutex);
  device.captures[stream] = {};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const std::lock_guard lock(device.mutex);
  *graph = reinterpret_cast<cudaGraph_t>(new Graph(std::move(device.captures[stream])));
  device.captures.erase(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const std::lock_guard lock(device.mutex);
  *status = device.captures.contains(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(new Graph(*reinterpret_cast<Graph*>(graph)));
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  for (const ptx::Work& work : *reinterpret_cast<Graph*>(graph)) device.enqueue(stream, work);
  return device.status();
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return destroy<Graph>(graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return destroy<Graph>(graph); }

// Streams and events. Work is over by the time that it has been enqueued, so there is nothing to wait for.

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return create(stream); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return destroy<char>(stream); }
cudaError_t cudaStreamQuery(cudaStream_t) { return device.status(); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return device.status(); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return device.status(); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return create(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return destroy<char>(event); }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return device.status(); }
cudaError_t cudaEventQuery(cudaEvent_t) { return device.status(); }

// The device.

cudaError_t cudaDeviceSynchronize() { return device.status(); }
cudaError_t cudaGetLastError() { return device.status(); }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }

cudaError_t cudaGetDevice(int* index) {
  *index = 0;
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  thread_local std::string text;
  const std::lock_guard lock(device.mutex);
  text = device.fault.empty() ? "error " + std::to_string(error) : device.fault;
  return text.c_str();
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult*) {
  *function = driver_function(name);
  return cudaSuccess;
}

}  // extern "C"
#pragma GCC visibility pop
