// Memory that is mapped straight from the kernel.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moe {

// Zeroed memory straight from the kernel: committed only when touched, on huge pages where the system allows, and
// really given back when freed.
class Pages {
 public:
  Pages() = default;
  explicit Pages(size_t bytes);
  Pages(Pages&& other) noexcept;
  Pages& operator=(Pages&& other) noexcept;
  ~Pages();

  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  uint8_t* data_ = nullptr;
  size_t size_ = 0;
};

// Memory that only grows, and whose contents need not last.
class Scratch {
 public:
  uint8_t* at_least(size_t bytes);
  size_t size() const { return pages_.size(); }

 private:
  Pages pages_;
};

}  // namespace moe
