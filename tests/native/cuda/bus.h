// Counts what a kernel reads from host memory and writes to it. See bus.cpp.
#pragma once

#include <cstdint>
#include <unordered_set>
#include <vector>

struct HostRange {
  uintptr_t start, end;
};

// Counts the accesses to those ranges that this thread makes while the object lives.
struct BusTraffic {
  explicit BusTraffic(const std::vector<HostRange>& sorted_ranges);
  ~BusTraffic();

  const std::vector<HostRange>& ranges;
  int64_t bytes_read = 0, bytes_written = 0, shared_reads = 0;
  std::unordered_set<uintptr_t> words_read;
};
