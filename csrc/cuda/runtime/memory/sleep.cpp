#include "cuda/runtime/memory/sleep.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>

#include "cuda/runtime/memory/resources.h"

namespace moe::gpu {
namespace {

// Calls the driver's function of that name.
#define MOE_DRIVER(name, ...) driver_call<decltype(name)>(#name, __VA_ARGS__)

template <class Function>
void driver_call(const char* name, auto... arguments) {
  auto* function = reinterpret_cast<Function*>(driver_function(name));
  const CUresult status = function ? function(arguments...) : CUDA_ERROR_NOT_SUPPORTED;
  if (status == CUDA_ERROR_OUT_OF_MEMORY) check(cudaErrorMemoryAllocation, "taking memory for experts");
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error(std::string("CUDA's ") + name + " failed with error " + std::to_string(status) +
                             ". Sleep needs a driver that manages virtual memory: update it, or serve without sleep.");
  }
}

CUmemAllocationProp memory_of(int device) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device;
  return properties;
}

void copy_and_wait(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const Stream stream = new_stream();
  check(cudaMemcpyAsync(to, from, bytes, kind, stream.get()), "copying for sleep");
  check(cudaStreamSynchronize(stream.get()), "copying for sleep");
}

// Addresses on a device, with or without memory behind them.
class Range {
 public:
  Range(int device, size_t bytes) : device(device), bytes(bytes) {
    MOE_DRIVER(cuMemAddressReserve, &address_, bytes, 0, 0, 0);
  }
  Range(const Range&) = delete;

  ~Range() {
    try {
      unmap();
      MOE_DRIVER(cuMemAddressFree, address_, bytes);
    } catch (const std::runtime_error&) {  // the context has ended, or failed
    }
  }

  void* start() const { return reinterpret_cast<void*>(address_); }

  void release(bool saves) {
    if (saves && !saved_) {
      auto copy = std::make_unique_for_overwrite<char[]>(bytes);
      copy_and_wait(copy.get(), start(), bytes, cudaMemcpyDeviceToHost);
      saved_ = std::move(copy);
    }
    unmap();
  }

  void restore() {
    const CUmemAllocationProp properties = memory_of(device);
    if (!handle_) {
      CUmemGenericAllocationHandle created;
      MOE_DRIVER(cuMemCreate, &created, bytes, &properties, 0);
      handle_ = created;
    }
    if (!is_mapped_) MOE_DRIVER(cuMemMap, address_, bytes, 0, *handle_, 0);
    is_mapped_ = true;
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    MOE_DRIVER(cuMemSetAccess, address_, bytes, &access, 1);
    if (saved_) copy_and_wait(start(), saved_.get(), bytes, cudaMemcpyHostToDevice);
    saved_.reset();
  }

  const int device;
  const size_t bytes;

 private:
  void unmap() {
    if (is_mapped_) MOE_DRIVER(cuMemUnmap, address_, bytes);
    is_mapped_ = false;
    if (handle_) MOE_DRIVER(cuMemRelease, *handle_);
    handle_.reset();
  }

  CUdeviceptr address_ = 0;
  std::optional<CUmemGenericAllocationHandle> handle_;
  bool is_mapped_ = false;
  std::unique_ptr<char[]> saved_;
};

// Never destroyed, since the driver may end first.
struct Releasable {
  std::mutex mutex;
  bool is_allowed = false;
  std::map<const void*, std::unique_ptr<Range>> ranges;
  std::set<int> asleep;
}& releasable = *new Releasable;

}  // namespace

void allow_sleep(bool is_allowed) {
  const std::lock_guard lock(releasable.mutex);
  releasable.is_allowed = is_allowed;
}

void* allocate_releasable(size_t bytes) {
  const std::lock_guard lock(releasable.mutex);
  if (!releasable.is_allowed) return nullptr;
  int device;
  check(cudaGetDevice(&device), "finding the GPU");
  const CUmemAllocationProp properties = memory_of(device);
  size_t page;
  MOE_DRIVER(cuMemGetAllocationGranularity, &page, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  if (bytes < page) return nullptr;
  auto range = std::make_unique<Range>(device, (bytes + page - 1) / page * page);
  range->restore();
  void* start = range->start();
  releasable.ranges[start] = std::move(range);
  return start;
}

bool free_releasable(void* start) {
  std::unique_lock lock(releasable.mutex);
  const auto range = releasable.ranges.extract(start);
  lock.unlock();
  if (range) succeeded(cudaDeviceSynchronize());  // as cudaFree would
  return !range.empty();
}

size_t bytes_to_save(int device, std::span<const void* const> refilled) {
  const std::lock_guard lock(releasable.mutex);
  size_t bytes = 0;
  for (const auto& [start, range] : releasable.ranges) {
    if (range->device == device && std::ranges::count(refilled, start) == 0) bytes += range->bytes;
  }
  return bytes;
}

size_t release_memory(int device, std::span<const void* const> refilled) {
  check(cudaDeviceSynchronize(), "waiting before sleep");
  const std::lock_guard lock(releasable.mutex);
  releasable.asleep.insert(device);
  size_t bytes = 0;
  for (const auto& [start, range] : releasable.ranges) {
    if (range->device != device) continue;
    range->release(std::ranges::count(refilled, start) == 0);
    bytes += range->bytes;
  }
  return bytes;
}

void restore_memory(int device) {
  const std::lock_guard lock(releasable.mutex);
  for (const auto& [start, range] : releasable.ranges) {
    if (range->device == device) range->restore();
  }
  releasable.asleep.erase(device);
}

void require_awake(int device) {
  const std::lock_guard lock(releasable.mutex);
  if (releasable.asleep.contains(device))
    throw std::runtime_error("the experts' memory on the GPU has been given back for sleep. Wake the server first.");
}

}  // namespace moe::gpu
