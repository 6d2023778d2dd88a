// What a GPU leaves undefined: the contents of fresh memory, and the order of blocks and warps.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace ptx {

// Normally fresh memory holds NaN, and the first block and warp run first. With this set, fresh memory holds noise, and
// the last run first. A sound kernel gives the same bits either way.
inline bool is_disordered = false;

// Fills memory or registers that nothing has written yet.
inline void spoil(void* start, size_t bytes) {
  if (!is_disordered) {
    std::memset(start, 0xff, bytes);
    return;
  }
  static uint64_t state = 1;
  for (size_t done = 0; done < bytes; done += sizeof state) {
    state ^= state << 13;
    state ^= state >> 7;
    state ^= state << 17;
    std::memcpy(static_cast<char*>(start) + done, &state, std::min(sizeof state, bytes - done));
  }
}

// Returns which of `count` blocks or warps runs in this turn.
inline uint64_t in_turn(uint64_t turn, uint64_t count) { return is_disordered ? count - 1 - turn : turn; }

}  // namespace ptx
