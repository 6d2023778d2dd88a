// How a runtime reaches experts that may be on disk. csrc/storage implements it.
#pragma once

#include <cstdint>
#include <span>

namespace moe {

// An expert may be read only while it is held. The calls of a process come one at a time.
class ExpertCache {
 public:
  // Begins a call, given its routes to each expert. Returns whether all of those are in RAM, and so held until `end`.
  virtual bool begin(std::span<const int> routes, int64_t tokens) = 0;
  // Returns the next wave of a call whose experts were not all in RAM, or an empty one once all have been returned.
  // It releases the previous wave, and waits for the disk. It throws if a read has failed or stalled.
  virtual std::span<const int> next_wave() = 0;
  // Returns the nanoseconds that the call has waited for the disk.
  virtual int64_t end() noexcept = 0;

  // Keeps an expert in RAM for a copy to a GPU, if it is there, and returns whether it is. Any thread may call it.
  virtual bool hold(int expert) noexcept = 0;
  virtual void release(int expert) noexcept = 0;

 protected:
  ~ExpertCache() = default;
};

}  // namespace moe
