// The one scratch buffer of a device, which its layers share whatever their shapes.
#pragma once

#include <memory>
#include <mutex>
#include <utility>

#include "cuda/runtime/memory/resources.h"

namespace moe::gpu {

// The buffer, and the mutex and event with which calls take turns. Nothing in the buffer outlasts a call.
//
// It is as large as the largest need so far. Growing replaces the buffer, so whoever captures its address in a graph
// must keep a copy of `buffer()`. A buffer that nobody has kept is freed.
class DeviceScratch {
 public:
  using Buffer = std::shared_ptr<uint8_t>;

  // Makes the buffer hold at least that many bytes. After a failure, it is as it was.
  void reserve(size_t bytes) {
    Buffer replaced;  // freed once the mutex is released, since freeing waits for the calls that still use it
    const std::lock_guard lock(mutex);
    if (bytes <= bytes_) return;
    Buffer larger = device_array<uint8_t>(bytes);
    replaced = std::exchange(buffer_, std::move(larger));
    bytes_ = bytes;
  }

  // The caller holds the mutex.
  const Buffer& buffer() const { return buffer_; }

  // Held while a call is enqueued. It also guards the workspaces that share this scratch, and their layers.
  std::mutex mutex;
  // Follows the latest call or swap that was enqueued outside a graph, on whichever stream.
  const Event last_call = new_event();

 private:
  Buffer buffer_;
  size_t bytes_ = 0;
};

}  // namespace moe::gpu
