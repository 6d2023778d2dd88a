// Loops that do nothing but read memory or multiply, to measure what the kernels could reach at best.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/kernel_tables.h"

namespace moe {

// Results are written here, so that the compiler cannot drop the loops.
inline volatile uint32_t measurement_sink;

// Reads memory as kStreams interleaved runs, and returns the bytes read.
template <int kStreams, int kPrefetchLead>
int64_t read_streams(const uint8_t* from, int64_t bytes) {
  // Streams that start a whole number of pages apart would compete for the same cache sets.
  const int64_t length = std::max<int64_t>(bytes / kStreams / 4096 * 4096 - 4096 / kStreams, 0);
  U32 seen[64 / sizeof(U32)] = {};
  for (int64_t offset = 0; offset < length; offset += 64) {
    MOE_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      const uint8_t* line = from + stream * length + offset;
      if (kPrefetchLead) __builtin_prefetch(line + kPrefetchLead);
      MOE_UNROLL
      for (size_t v = 0; v < 64 / sizeof(U32); ++v) seen[v] ^= load<U32>(line + v * sizeof(U32));
    }
  }
  for (const U32 vector : seen) {
    for (int lane = 0; lane < kLanes; ++lane) measurement_sink = vector[lane];
  }
  return length * kStreams;
}

// Reads memory in one of several patterns, since the fastest differs between machines.
inline int64_t read_memory(const uint8_t* from, int64_t bytes, int pattern) {
  constexpr std::array kPatterns = {read_streams<1, 2048>, read_streams<2, 2048>, read_streams<4, 0>,
                                    read_streams<4, 1024>, read_streams<8, 0>,    read_streams<8, 512>};
  static_assert(kPatterns.size() == kReadPatterns);
  return kPatterns[pattern](from, bytes);
}

// Repeats `step` on twelve independent sums, which hides every latency, and returns the number of operations.
template <class Sum, class Step>
int64_t run_chains(int64_t rounds, int products_per_lane, Step step) {
  constexpr int kChains = 12;
  Sum sums[kChains];
  MOE_UNROLL
  for (int chain = 0; chain < kChains; ++chain) sums[chain] = (Sum)splat(float(measurement_sink % 2 + chain));
  U32 operand = (U32)splat(1.0f / 3);
  for (int64_t round = 0; round < rounds; ++round) {
    MOE_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      hide_from_optimizer(operand);
      sums[chain] = step(sums[chain], operand);
    }
  }
  MOE_UNROLL
  for (int chain = 0; chain < kChains; ++chain) measurement_sink = ((U32)sums[chain])[0];
  return 2 * rounds * kChains * kLanes * products_per_lane;
}

template <class Kind>
int64_t run_dots(int64_t rounds) {
  using Sum = typename Kind::Sum;
  return run_chains<Sum>(rounds, 4, [](Sum sum, U32 codes) { return Kind::add(sum, codes, 0x03050709); });
}

// Runs one kind of product, and returns the number of operations.
inline int64_t multiply_in_registers(int64_t rounds, Peak peak) {
  if (peak == Peak::kBytes) return run_dots<Dot<255, 128, 32>>(rounds);
  if (peak == Peak::kBytesIntoHalfSums) return run_dots<Dot<15, 8, 32>>(rounds);
  return run_chains<F32>(rounds, 1,
                         [](F32 sum, U32 factor) { return multiply_add(as_float(factor), as_float(factor), sum); });
}

}  // namespace moe
