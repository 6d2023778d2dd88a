// Vulkan's buffers and command buffers as objects.
#pragma once

#include "vulkan/device/device.h"

namespace moe::vulkan {

// A Vulkan buffer with an allocation of its own.
class Buffer : public Object {
 public:
  Buffer(Device& device, size_t bytes, Memory kind = Memory::kDevice);

  VkBuffer get() const { return buffer_.get(); }
  size_t size() const { return size_; }
  uint64_t address() const { return address_; }
  uint8_t* mapped() const { return static_cast<uint8_t*>(mapped_); }

 private:
  size_t size_;
  Owned<VkDeviceMemory> memory_;
  Owned<VkBuffer> buffer_;
  uint64_t address_;
  void* mapped_ = nullptr;
};

// A position in a buffer.
struct Place {
  const Buffer& buffer;
  size_t offset = 0;

  Place operator+(size_t bytes) const { return {buffer, offset + bytes}; }
  uint64_t address() const { return buffer.address() + offset; }
};

// A command buffer and its fence, for one thread at a time. Its work follows all that was submitted before it.
class Commands {
 public:
  explicit Commands(Device& device);

  VkCommandBuffer get() const { return commands_; }
  void record(const std::function<void()>& body);
  void barrier() const;
  void submit() { device_.submit(commands_, fence_.get()); }
  void wait() { device_.wait(fence_.get()); }

  // Records a copy, submits it and waits for it.
  void copy(Place from, Place to, size_t bytes);

 private:
  Device& device_;
  Owned<VkCommandPool> pool_;
  Owned<VkFence> fence_;
  VkCommandBuffer commands_;
};

// Copies from the host's ordinary memory, in pieces that are too small to hold up a forward pass for long.
class Uploader {
 public:
  explicit Uploader(Device& device) : piece_(device, 1 << 20, Memory::kToDevice), commands_(device) {}

  void upload(const void* from, Place to, size_t bytes, const std::function<void()>& before_each_piece = [] {});

 private:
  std::mutex mutex_;
  Buffer piece_;
  Commands commands_;
};

}  // namespace moe::vulkan
