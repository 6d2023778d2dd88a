// The checksum of a stored expert. It is the sum of its pages' hashes, so pieces can be checked in any order.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace moe::storage {

inline constexpr size_t kPageBytes = 4096;

// Returns the part of the checksum for `size` bytes that lie at `offset` within the expert. Both are whole pages.
inline uint64_t checksum(const uint8_t* bytes, size_t size, size_t offset) {
  constexpr int kLanes = 8;  // enough to keep the multiplier busy
  // A step is one-to-one in each argument, so any change of a single word changes the result.
  const auto step = [](uint64_t state, uint64_t word) {
    state = std::rotl(state + word * 0x9e3779b97f4a7c15, 31) * 0xbf58476d1ce4e5b9;
    asm("" : "+r"(state));  // or the compiler may use vectors, which have no such product on a baseline CPU
    return state;
  };
  uint64_t total = 0;
  for (size_t page = 0; page < size; page += kPageBytes) {
    uint64_t lanes[kLanes] = {};
    for (const uint8_t *at = bytes + page, *end = at + kPageBytes; at < end; at += sizeof lanes) {
      __builtin_prefetch(at + kPageBytes);  // a drive's bytes arrive in no cache
#pragma GCC unroll 8
      for (int lane = 0; lane < kLanes; ++lane) {
        uint64_t word;
        std::memcpy(&word, at + lane * sizeof word, sizeof word);
        lanes[lane] = step(lanes[lane], word);
      }
    }
    uint64_t hash = offset + page + 1;
    for (const uint64_t lane : lanes) hash = step(hash, lane);
    total += hash;
  }
  return total;
}

}  // namespace moe::storage
