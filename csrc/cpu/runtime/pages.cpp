#include "cpu/runtime/pages.h"

#include <sys/mman.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace moe {

Pages::Pages(size_t bytes) : size_(bytes) {
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {
    throw std::runtime_error("the system refused " + std::to_string(bytes >> 20) +
                             " MiB of memory; free some, or raise this process's limit (ulimit -v)");
  }
  data_ = static_cast<uint8_t*>(mapped);
  madvise(mapped, bytes, MADV_HUGEPAGE);  // only a hint
}

Pages::Pages(Pages&& other) noexcept { *this = std::move(other); }

Pages& Pages::operator=(Pages&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  return *this;
}

Pages::~Pages() {
  if (data_) munmap(data_, size_);
}

uint8_t* Scratch::at_least(size_t bytes) {
  if (size() < bytes) {
    pages_ = Pages();  // first, so that both are never held at once
    pages_ = Pages(bytes + bytes / 4);
  }
  return pages_.data();
}

}  // namespace moe
