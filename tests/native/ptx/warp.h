// The state of a warp, on which instructions work.
#pragma once

#include <array>
#include <bit>
#include <span>

#include "memory/shared_memory.h"
#include "program.h"

namespace ptx {

using Mask = uint32_t;  // a bit for each lane
inline constexpr Mask kAllLanes = ~Mask{0};

inline Mask bit_of(int lane) { return Mask{1} << lane; }

// The lanes of a mask, for a range-based loop.
class LanesIn {
 public:
  explicit LanesIn(Mask mask) : left_(mask) {}

  LanesIn begin() const { return *this; }
  LanesIn end() const { return LanesIn(0); }
  int operator*() const { return std::countr_zero(left_); }
  void operator++() { left_ &= left_ - 1; }
  bool operator==(const LanesIn&) const = default;

 private:
  Mask left_;
};

// Returns a lane's value in the planes of a register. A predicate is a bool.
template <class T>
T value_in(const uint32_t* planes, int lane) {
  if constexpr (sizeof(T) == 8) {
    return T(uint64_t{planes[kLanes + lane]} << 32 | planes[lane]);
  } else if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<float>(planes[lane]);
  } else {
    return T(planes[lane]);
  }
}

// A cp.async that has not landed.
struct AsyncCopy {
  uint64_t to;
  const uint8_t* from;
  uint32_t bytes;
  uint32_t source_bytes;  // the rest become zero
  int group;
};

// What a lane has apart from its registers.
struct Thread {
  std::vector<uint8_t> stack;
  std::vector<AsyncCopy> copies;
  int committed_groups = 0;
};

struct Warp {
  std::vector<uint32_t> words;  // of its registers
  std::array<Thread, kLanes> threads;
  int first_thread = 0;  // in the block
  SharedMemory* shared = nullptr;
  std::span<uint8_t> parameters;

  template <class T>
  T get(Register from, int lane) const {
    return value_in<T>(&words[from.first_word], lane);
  }

  // Returns all the bits of a register, whatever its width.
  uint64_t bits(Register from, int lane) const {
    return from.is_wide ? get<uint64_t>(from, lane) : get<uint32_t>(from, lane);
  }

  void set(Register to, int lane, uint64_t value) {
    words[to.first_word + lane] = value;
    if (to.is_wide) words[to.first_word + kLanes + lane] = value >> 32;
  }

  // Returns the address that an operand such as [a+4] names. With a register of 32 bits, the sum wraps.
  uint64_t address(const Operand& operand, int lane) const {
    const Register base = operand.registers[0];
    const uint64_t sum = bits(base, lane) + operand.offset;
    return base.is_wide ? sum : uint32_t(sum);
  }

  // Returns the lanes in which a predicate holds.
  Mask where(const Operand& predicate) const {
    Mask mask = 0;
    for (int lane = 0; lane < kLanes; ++lane) mask |= Mask(get<bool>(predicate.registers[0], lane)) << lane;
    return predicate.is_negated ? ~mask : mask;
  }

  uint8_t* use_shared(uint64_t address, size_t bytes, int lane, SharedMemory::Use use) const {
    require_aligned(address, bytes);
    return shared->use(address, bytes, first_thread + lane, use);
  }
};

}  // namespace ptx
