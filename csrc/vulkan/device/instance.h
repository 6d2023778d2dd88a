// The Vulkan instance and its physical devices. The loader is opened at run time, so nothing links to it.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include <functional>
#include <memory>
#include <vector>

namespace moe::vulkan {

// clang-format off
#define MOE_VULKAN_FUNCTIONS(F)                                                                                        \
  F(AllocateCommandBuffers) F(AllocateDescriptorSets) F(AllocateMemory) F(BeginCommandBuffer) F(BindBufferMemory)      \
  F(CmdBindDescriptorSets) F(CmdBindPipeline) F(CmdCopyBuffer) F(CmdDispatchIndirect) F(CmdPipelineBarrier)            \
  F(CmdPushConstants) F(CreateBuffer) F(CreateCommandPool) F(CreateComputePipelines) F(CreateDescriptorPool)           \
  F(CreateDescriptorSetLayout) F(CreateDevice) F(CreateFence) F(CreatePipelineLayout) F(CreateShaderModule)            \
  F(DestroyBuffer) F(DestroyCommandPool) F(DestroyDescriptorPool) F(DestroyDescriptorSetLayout) F(DestroyDevice)       \
  F(DestroyFence) F(DestroyInstance) F(DestroyPipeline) F(DestroyPipelineLayout) F(DestroyShaderModule)                \
  F(EndCommandBuffer) F(EnumerateDeviceExtensionProperties) F(EnumeratePhysicalDevices) F(FreeMemory)                  \
  F(GetBufferDeviceAddress) F(GetBufferMemoryRequirements) F(GetDeviceQueue) F(GetPhysicalDeviceFeatures2)             \
  F(GetPhysicalDeviceMemoryProperties2) F(GetPhysicalDeviceProperties) F(GetPhysicalDeviceQueueFamilyProperties)       \
  F(MapMemory) F(QueueSubmit) F(ResetCommandPool) F(ResetFences) F(UpdateDescriptorSets) F(WaitForFences)
// clang-format on

// The Vulkan functions that the runtime calls, as the loader gave them.
struct Functions {
#define MOE_DECLARE(name) PFN_vk##name name;
  MOE_VULKAN_FUNCTIONS(MOE_DECLARE)
#undef MOE_DECLARE
};

// The base of everything that Python holds a handle to. Python frees an object only after all that were made from it.
struct Object {
  Object() = default;
  Object(const Object&) = delete;
  virtual ~Object() = default;
};

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, std::function<void(Handle)>>;

// What Python is told of a device, so that it can choose one.
struct PhysicalDevice {
  char name[VK_MAX_PHYSICAL_DEVICE_NAME_SIZE];
  int32_t type;       // a VkPhysicalDeviceType
  const char* lacks;  // the first thing that is needed and missing, or null
};

// Throws, with the cause and a remedy, unless the result is success.
void check(VkResult result, const char* doing);

// The opened loader, with its list of physical devices.
class Instance : public Object {
 public:
  explicit Instance(const char* loader);

  // Throws in a forked child.
  void check_process() const;
  int count() const { return devices_.size(); }
  VkPhysicalDevice physical(int index) const { return devices_.at(index); }
  PhysicalDevice describe(int index) const;
  // Returns a device's queue family that can compute, or -1.
  int compute_family(int index) const;
  // Keeps the instance from being destroyed. A lost device never is, so its instance must not be either.
  void keep_for_ever() const { static_cast<void>(instance_.release()); }

  Functions vk{};

 private:
  int process_;
  mutable Owned<VkInstance> instance_;
  std::vector<VkPhysicalDevice> devices_;
};

}  // namespace moe::vulkan
