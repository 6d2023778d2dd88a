#include "cuda/runtime/memory/pinned_memory.h"

#include <sys/mman.h>

#include <stdexcept>
#include <string>

namespace moe::gpu {

void Unmapping::operator()(void* start) const { munmap(start, bytes); }

Mapping map_pages(size_t bytes, int file) {
  void* start =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, file, 0);
  return Mapping(start == MAP_FAILED ? nullptr : start, {bytes});
}

void Unpinning::operator()(void* start) const {
  succeeded(cudaHostUnregister(start));
  madvise(start, bytes, MADV_DOFORK);
}

Registration pin(void* start, size_t bytes, unsigned flags) {
  if (!succeeded(cudaHostRegister(start, bytes, flags))) return {};
  madvise(start, bytes, MADV_DONTFORK);
  return Registration(start, {bytes});
}

MappedMemory::MappedMemory(size_t bytes, int file) : pages_(map_pages(bytes, file)) {
  if (pages_) registration_ = pin(pages_.get(), bytes, cudaHostRegisterMapped);
  if (!registration_) {
    pages_.reset();
    void* start;
    if (!succeeded(cudaHostAlloc(&start, bytes, cudaHostAllocMapped))) {
      throw std::runtime_error(
          "the system refused " + std::to_string(((bytes - 1) >> 20) + 1) +
          " MiB of pinned memory; free some RAM, end other programs that pin it, or lower --moe-pin");
    }
    driver_memory_.reset(start);
  }
  void* mapped;
  check(cudaHostGetDevicePointer(&mapped, on_host<void>(), 0), "mapping host memory");
  device_start_ = static_cast<uint8_t*>(mapped);
}

}  // namespace moe::gpu
