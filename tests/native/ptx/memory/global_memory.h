#pragma once

#include <cstddef>
#include <cstdint>
#include <map>

namespace ptx {

// The ranges that kernels may touch. The device's addresses are the host's with a high bit set, so each side faults on
// the other's pointers.
class GlobalMemory {
 public:
  // Returns spoilt memory, aligned to 256 bytes and no more, which is all that CUDA promises.
  uint64_t allocate(size_t bytes);
  void free(uint64_t address);

  // Pinned memory of the host's, which kernels reach at `mapped_address`.
  void map(const void* start, size_t bytes);
  void unmap(const void* start);
  static uint64_t mapped_address(const void* start);

  // Memory of the host's that stands for a tensor on the device, and keeps its address.
  void lend(const void* start, size_t bytes);
  void take_back(const void* start);

  // Returns where the host has these bytes. They must lie within one range.
  uint8_t* find(uint64_t address, size_t bytes) {
    const bool is_in_latest = address >= latest_.start && address < latest_.end && bytes <= latest_.end - address;
    if (!is_in_latest) latest_ = range_of(address, bytes);
    return on_host(address);
  }

 private:
  static constexpr uint64_t kOnDevice = uint64_t{1} << 60;
  static constexpr uint64_t kMapped = uint64_t{1} << 59;

  struct Range {
    uint64_t start = 0;
    uint64_t end = 0;
  };

  static uint8_t* on_host(uint64_t address) { return reinterpret_cast<uint8_t*>(address & ~(kOnDevice | kMapped)); }
  Range range_of(uint64_t address, size_t bytes) const;
  void remove(uint64_t address);

  std::map<uint64_t, size_t> sizes_;  // by start
  Range latest_;                      // that was found, since most accesses follow one to the same range
};

// Never destroyed, since other libraries free memory while the process exits.
inline GlobalMemory& global_memory = *new GlobalMemory;

}  // namespace ptx
