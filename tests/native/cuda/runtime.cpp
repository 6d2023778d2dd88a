// A CUDA runtime for tests. Every stream is a thread, so work really is asynchronous, and graphs keep and replay what
// was captured. Where CUDA leaves something undefined or only discouraged, this one is strict.
#include <cuda.h>
#include <pthread.h>
#include <sys/mman.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <future>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "bus.h"
#include "controls.h"
#include "threads.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {
using Work = std::function<void()>;
using Microseconds = std::chrono::microseconds;

Controls controls;

// The kernels and copies that this thread's stream has issued and not yet run, where waits are evaluated early.
thread_local std::vector<Work> issued_work;

// Whether this thread's stream has left out a kernel since its last wait. That one might have ended the next wait.
thread_local bool has_left_out_kernel = false;

void finish_issued_work() {
  for (const Work& work : std::exchange(issued_work, {})) work();
}
}  // namespace

inline namespace emulated_cuda {

struct EmulatedGraph {
  std::vector<Work> nodes;
  bool is_invalid = false;
};

struct EmulatedEvent {
  std::shared_future<void> latest;
  int64_t modelled_ns = 0;
};

struct EmulatedStream {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Work> queue;  // whose front stays while it runs
  bool is_closing = false;
  int64_t modelled_ns = 0;                      // when its last work ends
  std::atomic<cudaError_t> error{cudaSuccess};  // of this stream alone
  std::unique_ptr<EmulatedGraph> capture;
  std::thread thread{[this] { run(); }};

  ~EmulatedStream() {
    push([this] { is_closing = true; });
    thread.join();
  }

  void push(Work work) {
    const std::lock_guard lock(mutex);
    queue.push_back(std::move(work));
    changed.notify_all();
  }

  void drain() {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return queue.empty(); });
  }

  void run() {
    pthread_setname_np(pthread_self(), "emulated-stream");
    for (std::unique_lock lock(mutex); !is_closing;) {
      changed.wait(lock, [&] { return !queue.empty(); });
      const Work& work = queue.front();
      lock.unlock();
      while (controls.is_paused) std::this_thread::sleep_for(Microseconds(200));
      work();
      lock.lock();
      if (queue.size() == 1 && !issued_work.empty()) {
        lock.unlock();
        finish_issued_work();
        lock.lock();
      }
      queue.pop_front();
      if (queue.empty()) changed.notify_all();
    }
  }
};

namespace {

struct Region {
  size_t bytes;
  bool is_mapped;
  int64_t table_bytes = 0;
};
using Regions = std::map<const char*, Region>;

struct Device {
  std::recursive_mutex mutex;
  std::map<cudaStream_t, std::shared_ptr<EmulatedStream>> streams;
  Regions memory, pinned;
  std::map<const void*, int> shared_bytes;  // that each kernel has asked for
  std::atomic<cudaError_t> fault{cudaSuccess};
  std::atomic<uint64_t> writes{0};   // by memory operations
  int64_t host_ns = 0, link_ns = 0;  // by the modelled clock: the latest wait of the host's, and the latest copy's end
}& device = *new Device;

// The modelled clock runs as work is enqueued, and holds up nothing. Work starts when its stream is free, but not
// before the host could have enqueued it. Copies take turns on one link.
int64_t model(cudaStream_t stream, int64_t ns, int64_t not_before = 0) {
  stream->modelled_ns = std::max({stream->modelled_ns, device.host_ns, not_before}) + ns;
  controls.modelled_ns = std::max<int64_t>(controls.modelled_ns, stream->modelled_ns);
  return stream->modelled_ns;
}

thread_local cudaError_t last_error = cudaSuccess;

// The devices differ only in their contexts. A thread starts with none, and gets device 0's once it needs one.
constexpr int kDevices = 8, kNoContext = -1;
thread_local int current_device = kNoContext;

void bind_context(int index = std::max(current_device, 0)) { controls.contexts |= 1 << (current_device = index); }

CUresult get_context(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(intptr_t{current_device} - kNoContext);
  return CUDA_SUCCESS;
}

CUresult set_context(CUcontext context) {
  current_device = reinterpret_cast<intptr_t>(context) + kNoContext;
  return CUDA_SUCCESS;
}

cudaError_t failure(cudaError_t error) { return error ? last_error = error : error; }

// Every entry point takes one.
std::unique_lock<std::recursive_mutex> enter() {
  char name[16];
  pthread_getname_np(pthread_self(), name, sizeof name);
  if (std::string_view(name).starts_with("moe-") || std::string_view(name) == "emulated-stream")
    ++controls.forbidden_calls;
  return std::unique_lock(device.mutex);
}

std::optional<Region> region_of(const Regions& regions, const void* start, size_t bytes) {
  const auto after = regions.upper_bound(static_cast<const char*>(start));
  if (after == regions.begin()) return {};
  const auto& [first, region] = *std::prev(after);
  return static_cast<const char*>(start) + bytes <= first + region.bytes ? std::optional(region) : std::nullopt;
}

// For what no capture may contain. It ruins that of the stream, or with no stream every one.
cudaError_t outside_capture(cudaStream_t only = nullptr) {
  const auto lock = enter();
  cudaError_t status = cudaSuccess;
  for (const auto& [stream, _] : device.streams) {
    if (!stream->capture || (only && stream != only)) continue;
    stream->capture->is_invalid = true;
    status = cudaErrorStreamCaptureUnsupported;
  }
  return failure(status);
}

cudaError_t enqueue(cudaStream_t stream, Work work) {
  const auto lock = enter();
  if (!device.streams.contains(stream)) return failure(cudaErrorInvalidValue);
  if (!stream->capture) {
    stream->push(std::move(work));
    return failure(device.fault);
  }
  stream->capture->nodes.push_back(std::move(work));
  return failure(stream->capture->is_invalid ? cudaErrorStreamCaptureInvalidated : cudaSuccess);
}

// Enqueues work that starts once all before it has ended.
cudaError_t submit(cudaStream_t stream, Work work) {
  return enqueue(stream, [=] {
    finish_issued_work();
    work();
  });
}

// Enqueues a kernel or a copy, which a later wait may overtake.
cudaError_t issue(cudaStream_t stream, Work work) {
  return enqueue(stream, [=] {
    issued_work.push_back(work);
    if (!controls.evaluates_waits_early) finish_issued_work();
  });
}

cudaError_t add_pinned(void* start, size_t bytes, bool is_mapped) {
  const auto lock = enter();
  if (region_of(device.pinned, start, 1)) return failure(cudaErrorHostMemoryAlreadyRegistered);
  bind_context();
  const int64_t table_bytes = __int128(bytes) * controls.page_table_bytes_per_gib >> 30;
  if (int64_t(bytes) > controls.pin_limit - controls.pinned_bytes ||
      (table_bytes && controls.device_bytes + table_bytes > controls.capacity)) {
    return failure(cudaErrorMemoryAllocation);
  }
  device.pinned[static_cast<char*>(start)] = {bytes, is_mapped, table_bytes};
  controls.device_bytes += table_bytes;
  controls.pinned_bytes += bytes;
  // The host reads zeros where a kernel would have written.
  if (controls.is_hollow && is_mapped) madvise(start, bytes, MADV_DONTNEED);
  return cudaSuccess;
}

using Flag = std::atomic<uint32_t>;

void write_flag(Flag& flag, uint32_t value) {
  finish_issued_work();  // its fence
  if (controls.waits_go_wrong == kWritesAreLost) return;
  ++device.writes;
  flag = value;
}

void wait_for_flag(CUstream stream, const Flag& flag, uint32_t value) {
  ++controls.waits_for_memory;
  if (std::exchange(has_left_out_kernel, false) && controls.is_hollow) return;
  const auto wait_while = [](auto condition) {
    while (condition()) {
      finish_issued_work();
      std::this_thread::sleep_for(Microseconds(20));
    }
  };
  const uint64_t writes = device.writes;
  if (controls.waits_go_wrong == kWaitsFail) return stream->error.store(cudaErrorNotPermitted);
  wait_while([&] { return controls.waits_go_wrong == kWaitsMissTheCpu && device.writes == writes; });
  wait_while([&] { return controls.waits_go_wrong == kWaitsNeverEnd || flag != value; });
}

CUresult memory_operations(CUstream stream, unsigned count, CUstreamBatchMemOpParams* given, unsigned) {
  const auto lock = enter();
  std::vector<Work> operations;
  for (unsigned index = 0; index < count; ++index) {
    const auto operation = given[index].waitValue;  // a write has the same fields
    Flag* flag = reinterpret_cast<Flag*>(operation.address);
    const auto region = region_of(device.pinned, flag, sizeof *flag);
    if (!region || !region->is_mapped) return CUDA_ERROR_INVALID_VALUE;
    if (operation.operation == CU_STREAM_MEM_OP_WRITE_VALUE_32) {
      operations.push_back([=] { write_flag(*flag, operation.value); });
    } else if (operation.flags == CU_STREAM_WAIT_VALUE_EQ) {
      operations.push_back([=] { wait_for_flag(stream, *flag, operation.value); });
    } else {
      return CUDA_ERROR_INVALID_VALUE;
    }
  }
  if (controls.cannot_capture_memory_operations && outside_capture(stream)) return CUDA_ERROR_NOT_SUPPORTED;
  const cudaError_t status = enqueue(stream, [=] {
    for (const Work& operation : operations) operation();
  });
  return status ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

}  // namespace

// Virtual memory. A handle is its size. What is unmapped loses its contents, and any access to it is a fault.
constexpr size_t kDevicePage = 4096;
constexpr int kReserved = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

CUresult valid_if(bool condition) { return condition ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*, int) {
  *bytes = kDevicePage;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  *start = CUdeviceptr(mmap(nullptr, bytes, PROT_NONE, kReserved, -1, 0));
  return valid_if(*start != CUdeviceptr(MAP_FAILED) && bytes % kDevicePage == 0);
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) {
  return valid_if(!munmap(reinterpret_cast<void*>(start), bytes));
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp*,
                     unsigned long long) {
  if (controls.device_bytes + int64_t(bytes) > controls.capacity) return CUDA_ERROR_OUT_OF_MEMORY;
  controls.device_bytes += * handle = bytes;
  ++controls.allocations;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  controls.device_bytes -= handle;
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t, CUmemGenericAllocationHandle handle, unsigned long long) {
  const auto lock = enter();
  return valid_if(handle == bytes && device.memory.insert({reinterpret_cast<char*>(start), {bytes, false}}).second);
}

CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
  const auto lock = enter();
  return valid_if(device.memory.erase(reinterpret_cast<char*>(start)) &&
                  mmap(reinterpret_cast<void*>(start), bytes, PROT_NONE, kReserved | MAP_FIXED, -1, 0) != MAP_FAILED);
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t bytes, const CUmemAccessDesc*, size_t) {
  const auto lock = enter();
  return valid_if(region_of(device.memory, reinterpret_cast<void*>(start), bytes) &&
                  !mprotect(reinterpret_cast<void*>(start), bytes, PROT_READ | PROT_WRITE));
}

const char* cudaGetErrorString(cudaError_t error) {
  thread_local std::string text;
  return (text = error == cudaErrorMemoryAllocation ? "out of memory" : "error " + std::to_string(error)).c_str();
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaGetDevice(int* index) {
  *index = std::max(current_device, 0);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  const auto lock = enter();
  if (index < 0 || index >= kDevices) return failure(cudaErrorInvalidValue);
  bind_context(index);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  if (const cudaError_t error = outside_capture()) return error;
  ++controls.synchronizations;
  auto lock = enter();
  const auto streams = device.streams;
  lock.unlock();
  for (const auto& [stream, _] : streams) stream->drain();
  return failure(device.fault);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, void*) {
  bind_context();  // which CUDA's documentation does not rule out
  const std::map<std::string_view, void*> known{
      {"cuStreamBatchMemOp", controls.lacks_memory_operations ? nullptr : reinterpret_cast<void*>(memory_operations)},
      {"cuMemGetAllocationGranularity", reinterpret_cast<void*>(cuMemGetAllocationGranularity)},
      {"cuMemAddressReserve", reinterpret_cast<void*>(cuMemAddressReserve)},
      {"cuMemAddressFree", reinterpret_cast<void*>(cuMemAddressFree)},
      {"cuMemCreate", reinterpret_cast<void*>(cuMemCreate)},
      {"cuMemRelease", reinterpret_cast<void*>(cuMemRelease)},
      {"cuMemMap", reinterpret_cast<void*>(cuMemMap)},
      {"cuMemUnmap", reinterpret_cast<void*>(cuMemUnmap)},
      {"cuMemSetAccess", reinterpret_cast<void*>(cuMemSetAccess)},
      {"cuCtxGetCurrent", reinterpret_cast<void*>(get_context)},
      {"cuCtxSetCurrent", reinterpret_cast<void*>(set_context)}};
  *function = known.at(name);
  return cudaSuccess;
}

// Of exactly that size, so that a sanitizer sees any access beyond it.
cudaError_t cudaMalloc(void** start, size_t bytes) {
  const auto lock = enter();
  if (const cudaError_t error = outside_capture()) return error;
  bind_context();
  if (controls.device_bytes + int64_t(bytes) > controls.capacity || posix_memalign(start, 256, bytes)) {
    return failure(cudaErrorMemoryAllocation);
  }
  std::memset(*start, 0xff, std::min<size_t>(bytes, 1 << 16));
  device.memory[static_cast<char*>(*start)] = {bytes, false};
  controls.device_bytes += bytes;
  ++controls.allocations;
  return cudaSuccess;
}

cudaError_t cudaFree(void* start) {
  if (const cudaError_t error = cudaDeviceSynchronize()) return error;
  const auto lock = enter();
  controls.device_bytes -= device.memory.extract(static_cast<char*>(start)).mapped().bytes;
  std::free(start);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned flags) {
  if (const cudaError_t error = outside_capture()) return error;
  if (controls.refuses_host_allocating || posix_memalign(start, 4096, bytes)) return failure(cudaErrorMemoryAllocation);
  const cudaError_t status = add_pinned(*start, bytes, flags & cudaHostAllocMapped);
  if (status) std::free(*start);
  return status;
}

cudaError_t cudaFreeHost(void* start) {
  const cudaError_t status = cudaHostUnregister(start);
  std::free(start);
  return status;
}

cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned flags) {
  if (const cudaError_t error = outside_capture()) return error;
  if (bytes == 0) return failure(cudaErrorInvalidValue);
  if (controls.refuses_registering) return failure(cudaErrorMemoryAllocation);
  return add_pinned(start, bytes, flags & cudaHostRegisterMapped);
}

cudaError_t cudaHostUnregister(void* start) {
  const auto lock = enter();
  const Region region = device.pinned.extract(static_cast<char*>(start)).mapped();
  controls.pinned_bytes -= region.bytes;
  controls.device_bytes -= region.table_bytes;
  return outside_capture();
}

cudaError_t cudaHostGetDevicePointer(void** mapped, void* start, unsigned) {
  const auto lock = enter();
  const auto region = region_of(device.pinned, *mapped = start, 1);
  return failure(region && region->is_mapped ? cudaSuccess : cudaErrorInvalidValue);
}

// The source is read only when the copy runs, since CUDA promises no more even of memory that is not pinned.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  const auto lock = enter();
  if (const cudaError_t error = outside_capture(stream)) return error;
  if (!region_of(device.memory, kind == cudaMemcpyHostToDevice ? to : from, bytes))
    return failure(cudaErrorInvalidValue);
  controls.copied_bytes += bytes;
  if (!region_of(device.pinned, from, bytes)) controls.pageable_bytes += bytes;
  if (const int64_t rate = controls.link_bytes_per_us) {
    device.link_ns = model(stream, bytes * 1000 / rate, device.link_ns);
    controls.modelled_link_ns += bytes * 1000 / rate;
  }
  if (controls.is_hollow) return submit(stream, [] {});
  const bool is_garbled = controls.garbles_copies;
  const cudaError_t status = issue(stream, [=] {
    std::this_thread::sleep_for(Microseconds(controls.copy_delay_us));
    while (controls.holds_copies) std::this_thread::sleep_for(Microseconds(200));
    std::memcpy(to, from, is_garbled ? bytes / 2 : bytes);
  });
  return is_garbled ? failure(cudaErrorInvalidValue) : status;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  if (controls.is_hollow) return submit(stream, [] {});
  return issue(stream, [=] { std::memset(to, value, bytes); });
}

cudaError_t allow_shared_memory(const void* function, int bytes) {
  if (bytes > 163 << 10) return failure(cudaErrorInvalidValue);
  const auto lock = enter();
  device.shared_bytes[function] = bytes;
  return cudaSuccess;
}

cudaError_t enqueue_kernel(const cudaLaunchConfig_t& config, const void* function, std::function<void()> kernel) {
  const auto [x, y, z] = config.gridDim;
  const unsigned threads = config.blockDim.x;
  if (x == 0 || y == 0 || y > 65535 || z != 1 || threads % 32 || threads > 1024)
    return failure(cudaErrorInvalidConfiguration);
  const auto lock = enter();
  if (config.dynamicSmemBytes > std::max<size_t>(48 << 10, device.shared_bytes[function]))
    return failure(cudaErrorInvalidValue);
  if (controls.kernel_us) model(config.stream, 1000 * controls.kernel_us);
  if (controls.is_hollow && controls.runs_next_kernels == 0) {
    return submit(config.stream, [] {
      has_left_out_kernel = true;
      ++controls.kernels;
    });
  }
  if (controls.runs_next_kernels) --controls.runs_next_kernels;
  std::vector<HostRange> ranges;  // a kernel can reach any pinned memory, mapped by request or not
  for (const auto& [start, region] : device.pinned)
    ranges.push_back({uintptr_t(start), uintptr_t(start) + region.bytes});
  return issue(config.stream, [=] {
    std::this_thread::sleep_for(Microseconds(controls.kernel_delay_us));
    BusTraffic traffic(ranges);
    if (!run_grid(config, kernel)) device.fault = cudaErrorLaunchFailure;
    controls.host_bytes_read += traffic.bytes_read;
    controls.host_bytes_written += traffic.bytes_written;
    controls.shared_host_reads += traffic.shared_reads;
    ++controls.kernels;
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, void (*function)(void*), void* data) {
  return submit(stream, [=] {
    ++controls.host_functions;
    function(data);
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  const auto lock = enter();
  const auto created = std::make_shared<EmulatedStream>();
  device.streams[*stream = created.get()] = created;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  stream->drain();
  const auto lock = enter();
  device.streams.erase(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (const cudaError_t error = outside_capture(stream)) return error;
  ++controls.synchronizations;
  stream->drain();
  const auto lock = enter();
  device.host_ns = model(stream, 0);
  return failure(device.fault);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (const cudaError_t error = outside_capture(stream)) return error;
  const std::lock_guard lock(stream->mutex);
  return stream->queue.empty() ? failure(stream->error ? stream->error : device.fault) : cudaErrorNotReady;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new EmulatedEvent;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (const cudaError_t error = outside_capture(stream)) return error;
  const auto lock = enter();
  event->modelled_ns = model(stream, 0);
  const auto reached = std::make_shared<std::promise<void>>();
  event->latest = reached->get_future();
  return submit(stream, [=] { reached->set_value(); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (const cudaError_t error = outside_capture()) return error;
  const bool is_pending = event->latest.valid() && event->latest.wait_for(Microseconds(0)) != std::future_status::ready;
  return is_pending && !controls.ignores_events ? cudaErrorNotReady : failure(device.fault);
}

// For the event's latest record at the time of the call, if there is one.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  if (const cudaError_t error = outside_capture(stream)) return error;
  if (!event->latest.valid() || controls.ignores_events) return cudaSuccess;
  const auto lock = enter();
  model(stream, 0, event->modelled_ns);
  return submit(stream, [latest = event->latest] { latest.wait(); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  const auto lock = enter();
  stream->capture = std::make_unique<EmulatedGraph>();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const auto lock = enter();
  std::unique_ptr<EmulatedGraph> captured = std::move(stream->capture);
  controls.graph_nodes = captured->nodes.size();
  *graph = captured->is_invalid ? nullptr : captured.release();
  return failure(*graph ? cudaSuccess : cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const auto lock = enter();
  *status = stream->capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  *executable = new EmulatedGraph(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const cudaError_t status = enqueue(stream, [nodes = executable->nodes] {
    for (const Work& node : nodes) node();
  });
  if (controls.launches_block) stream->drain();
  return status;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return cudaGraphDestroy(executable); }

}  // namespace emulated_cuda

// What torch.cuda would do, for ctypes.
EXPORT Controls* emulated_controls() { return &controls; }
EXPORT int emulated_new_stream(cudaStream_t* stream) {
  return cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking);
}
EXPORT int emulated_synchronize() {
  const cudaError_t status = cudaDeviceSynchronize();
  --controls.synchronizations;
  device.fault = cudaSuccess;
  return status;
}
EXPORT int emulated_set_device(int index) { return cudaSetDevice(index); }
EXPORT int emulated_bound_device() { return current_device; }
EXPORT int emulated_drain(cudaStream_t stream) { return cudaStreamSynchronize(stream); }
EXPORT void emulated_spend(cudaStream_t stream, int microseconds) {
  const auto lock = enter();
  model(stream, int64_t{1000} * microseconds);
}
EXPORT int emulated_begin_capture(cudaStream_t stream) {
  return cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
}
EXPORT int emulated_end_capture(cudaStream_t stream, cudaGraph_t* graph) { return cudaStreamEndCapture(stream, graph); }
EXPORT int emulated_replay(cudaGraph_t graph, cudaStream_t stream) { return cudaGraphLaunch(graph, stream); }
