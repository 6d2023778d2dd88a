#include "global_memory.h"

#include <cstdlib>

#include "../disorder.h"
#include "../fault.h"

namespace ptx {
namespace {

constexpr size_t kAlignment = 256;
constexpr size_t kGapBytes = 4096;  // after an allocation, so that an overrun does not land in the next

}  // namespace

uint64_t GlobalMemory::allocate(size_t bytes) {
  const size_t unit = 2 * kAlignment;
  uint8_t* start = static_cast<uint8_t*>(std::aligned_alloc(unit, (bytes + kGapBytes) / unit * unit)) + kAlignment;
  spoil(start, bytes);
  const uint64_t address = reinterpret_cast<uint64_t>(start) | kOnDevice;
  sizes_[address] = bytes;
  return address;
}

void GlobalMemory::free(uint64_t address) {
  if (address == 0) return;
  remove(address);
  std::free(on_host(address) - kAlignment);
}

void GlobalMemory::map(const void* start, size_t bytes) { sizes_[mapped_address(start)] = bytes; }

void GlobalMemory::unmap(const void* start) { remove(mapped_address(start)); }

uint64_t GlobalMemory::mapped_address(const void* start) { return reinterpret_cast<uint64_t>(start) | kMapped; }

void GlobalMemory::lend(const void* start, size_t bytes) { sizes_[reinterpret_cast<uint64_t>(start)] = bytes; }

void GlobalMemory::take_back(const void* start) { remove(reinterpret_cast<uint64_t>(start)); }

GlobalMemory::Range GlobalMemory::range_of(uint64_t address, size_t bytes) const {
  const auto after = sizes_.upper_bound(address);
  if (after == sizes_.begin()) throw Fault("out of bounds: nothing is at " + hex(address));
  const auto [start, size] = *std::prev(after);
  const uint64_t offset = address - start;
  if (offset > size || bytes > size - offset) {
    throw Fault("out of bounds: " + std::to_string(bytes) + " bytes at offset " + std::to_string(offset) +
                " of an allocation of " + std::to_string(size));
  }
  return {start, start + size};
}

void GlobalMemory::remove(uint64_t address) {
  sizes_.erase(address);
  latest_ = {};
}

}  // namespace ptx
