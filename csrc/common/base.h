// What all native code uses: macros, element types, rounding of sizes, and unaligned loads and stores.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define MOE_INLINE __host__ __device__ __forceinline__
#else
#define MOE_INLINE inline __attribute__((always_inline))
#endif
#define MOE_EXPORT extern "C" __attribute__((visibility("default")))

namespace moe {

// The type of a tensor's elements.
enum class Dtype : int32_t { kF32, kBF16, kF16, kI32, kI64 };

constexpr int size_of(Dtype type) {
  return type == Dtype::kI64 ? 8 : type == Dtype::kBF16 || type == Dtype::kF16 ? 2 : 4;
}

template <class T>
constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Reads a value at any address, since checkpoints and callers promise no alignment. On a GPU everything is aligned, and
// the compiler makes wide loads only from a typed pointer.
template <class T>
MOE_INLINE T load(const void* from) {
#ifdef MOE_DEVICE_CODE
  return *static_cast<const T*>(from);
#else
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
#endif
}

template <class T>
MOE_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

}  // namespace moe
