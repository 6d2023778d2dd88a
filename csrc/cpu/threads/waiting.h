// Waits for a condition by spinning.
#pragma once

#include <sched.h>

#include <chrono>

namespace moe {

using Microseconds = std::chrono::microseconds;
using Moment = std::chrono::steady_clock::time_point;

// Long enough to bridge the phases of a layer. Any longer takes the core from torch's own threads.
inline constexpr Microseconds kSpinTime{50};

// Returns whether the condition came true within `limit`. After `busy` of that, other threads may have the core.
template <class Condition>
bool wait_until(Condition condition, Microseconds busy, Microseconds limit) {
  if (condition()) return true;
  const auto start = std::chrono::steady_clock::now();
  for (Microseconds waited{0}; waited < limit;) {
    if (waited >= busy) sched_yield();
    for (int round = 0; round < 16; ++round) {
      if (condition()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
    waited = std::chrono::duration_cast<Microseconds>(std::chrono::steady_clock::now() - start);
  }
  return false;
}

}  // namespace moe
