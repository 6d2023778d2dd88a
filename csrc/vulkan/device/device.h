// An open Vulkan device: its memory, its queue and the objects made on it.
#pragma once

#include <atomic>
#include <mutex>

#include "vulkan/device/instance.h"

namespace moe::vulkan {

// What an allocation is for. The host can map the last two kinds.
enum class Memory { kDevice, kToDevice, kFromDevice };

// A logical device and its one queue. Any thread may use it.
class Device : public Object {
 public:
  Device(const Instance& instance, int index, double patience_seconds);
  ~Device() override {
    if (loss_ != VK_SUCCESS) instance_.keep_for_ever();
  }

  VkDevice get() const { return device_.get(); }
  uint32_t family() const { return family_; }  // of its queue
  // Throws in a forked child, and for good once work has been lost. Call it before taking any lock.
  void check_usable() const;
  int64_t free_bytes() const;

  // Returns an owner that destroys the handle. The device may still be using what lost work refers to, so once work has
  // been lost nothing is destroyed.
  template <class Handle, class Destroy>
  Owned<Handle> own(Handle handle, Destroy destroy) const {
    return {handle, [this, destroy](Handle owned) {
              if (loss_ == VK_SUCCESS) destroy(get(), owned, nullptr);
            }};
  }
  // Creates a Vulkan object, and returns its owner.
  template <class Info, class Handle, class Destroy>
  Owned<Handle> make(VkResult (*create)(VkDevice, const Info*, const VkAllocationCallbacks*, Handle*), Destroy destroy,
                     const Info& info, const char* doing) const {
    Handle handle;
    check(create(get(), &info, nullptr, &handle), doing);
    return own(handle, destroy);
  }
  Owned<VkDeviceMemory> allocate(const VkMemoryRequirements& needs, Memory kind);

  void submit(VkCommandBuffer commands, VkFence fence);
  void wait(VkFence fence);

  const Functions& vk;

 private:
  uint32_t memory_type(uint32_t allowed, Memory kind) const;

  const Instance& instance_;
  VkPhysicalDevice physical_;
  uint32_t family_;
  uint64_t patience_nanoseconds_;
  bool has_budget_;
  VkPhysicalDeviceMemoryProperties memory_;
  std::atomic<VkResult> loss_{VK_SUCCESS};
  std::atomic<int64_t> allocated_[VK_MAX_MEMORY_HEAPS] = {};
  Owned<VkDevice> device_;
  VkQueue queue_;
  std::mutex queue_mutex_;
};

}  // namespace moe::vulkan
