#pragma once

#include <charconv>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace ptx {

// Something that a kernel must not do, or that the interpreter cannot.
struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};

inline std::string hex(uint64_t value) {
  char digits[16];
  char* end = std::to_chars(digits, std::end(digits), value, 16).ptr;
  return "0x" + std::string(digits, end);
}

inline void require_aligned(uint64_t address, size_t bytes) {
  if ((address & (bytes - 1)) != 0) throw Fault("misaligned: " + std::to_string(bytes) + " bytes at " + hex(address));
}

}  // namespace ptx
