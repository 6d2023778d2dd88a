#include "vulkan/device/device.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace moe::vulkan {
namespace {

constexpr const char* kBudget = VK_EXT_MEMORY_BUDGET_EXTENSION_NAME;

bool has_extension(const Functions& vk, VkPhysicalDevice physical, std::string_view name) {
  uint32_t count = 0;
  check(vk.EnumerateDeviceExtensionProperties(physical, nullptr, &count, nullptr), "to list extensions");
  std::vector<VkExtensionProperties> extensions(count);
  check(vk.EnumerateDeviceExtensionProperties(physical, nullptr, &count, extensions.data()), "to list extensions");
  return std::ranges::any_of(extensions, [&](const auto& extension) { return extension.extensionName == name; });
}

}  // namespace

Device::Device(const Instance& instance, int index, double patience_seconds)
    : vk(instance.vk),
      instance_(instance),
      physical_(instance.physical(index)),
      family_(instance.compute_family(index)),
      patience_nanoseconds_(patience_seconds * 1e9),
      has_budget_(has_extension(vk, physical_, kBudget)) {
  VkPhysicalDeviceMemoryProperties2 memory{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
  vk.GetPhysicalDeviceMemoryProperties2(physical_, &memory);
  memory_ = memory.memoryProperties;

  const float priority = 1;
  const VkDeviceQueueCreateInfo queue{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                      .queueFamilyIndex = family_,
                                      .queueCount = 1,
                                      .pQueuePriorities = &priority};
  const VkPhysicalDeviceVulkan12Features features{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
                                                  .bufferDeviceAddress = true};
  const VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                .pNext = &features,
                                .queueCreateInfoCount = 1,
                                .pQueueCreateInfos = &queue,
                                .enabledExtensionCount = has_budget_,
                                .ppEnabledExtensionNames = &kBudget};
  VkDevice device;
  check(vk.CreateDevice(physical_, &info, nullptr, &device), "to open the device");
  device_ = own(device, [this](VkDevice, VkDevice owned, auto) { vk.DestroyDevice(owned, nullptr); });
  vk.GetDeviceQueue(device, family_, 0, &queue_);
}

void Device::check_usable() const {
  instance_.check_process();
  check(loss_, "earlier");
}

// Without the extension, other processes' use is unknown.
int64_t Device::free_bytes() const {
  check_usable();
  const uint32_t heap = memory_.memoryTypes[memory_type(~0u, Memory::kDevice)].heapIndex;
  if (!has_budget_) return std::max<int64_t>(memory_.memoryHeaps[heap].size - allocated_[heap], 0);
  VkPhysicalDeviceMemoryBudgetPropertiesEXT budget{.sType =
                                                       VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
  VkPhysicalDeviceMemoryProperties2 memory{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2,
                                           .pNext = &budget};
  vk.GetPhysicalDeviceMemoryProperties2(physical_, &memory);
  return std::max<int64_t>(budget.heapBudget[heap] - budget.heapUsage[heap], 0);
}

// Drivers list types with fewer properties first, so a bank does not land in the small heap that the host can map.
uint32_t Device::memory_type(uint32_t allowed, Memory kind) const {
  const VkMemoryPropertyFlags needed = kind == Memory::kDevice
                                           ? VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
                                           : VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  const VkMemoryPropertyFlags cached = kind == Memory::kFromDevice ? VK_MEMORY_PROPERTY_HOST_CACHED_BIT : 0;
  for (const VkMemoryPropertyFlags wanted : {needed | cached, needed}) {
    for (uint32_t type = 0; type < memory_.memoryTypeCount; ++type) {
      if (allowed >> type & 1 && (memory_.memoryTypes[type].propertyFlags & wanted) == wanted) return type;
    }
  }
  throw std::runtime_error("the Vulkan device has no suitable type of memory. Update the driver.");
}

Owned<VkDeviceMemory> Device::allocate(const VkMemoryRequirements& needs, Memory kind) {
  const VkMemoryAllocateFlagsInfo flags{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                        .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  const VkMemoryAllocateInfo info{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                                  .pNext = &flags,
                                  .allocationSize = needs.size,
                                  .memoryTypeIndex = memory_type(needs.memoryTypeBits, kind)};
  std::atomic<int64_t>& total = allocated_[memory_.memoryTypes[info.memoryTypeIndex].heapIndex];
  const auto free = [this, &total, size = needs.size](VkDevice device, VkDeviceMemory memory, auto) {
    vk.FreeMemory(device, memory, nullptr);
    total -= size;
  };
  auto memory = make(vk.AllocateMemory, free, info, ("to allocate " + std::to_string(needs.size) + " bytes").c_str());
  total += needs.size;
  return memory;
}

void Device::submit(VkCommandBuffer commands, VkFence fence) {
  check_usable();
  check(vk.ResetFences(get(), 1, &fence), "to submit work");
  const VkSubmitInfo info{
      .sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &commands};
  const std::lock_guard lock(queue_mutex_);
  const VkResult result = vk.QueueSubmit(queue_, 1, &info, fence);
  if (result == VK_ERROR_DEVICE_LOST) loss_ = result;  // any other failure leaves all as it was
  check(result, "to submit work");
}

void Device::wait(VkFence fence) {
  const VkResult result = vk.WaitForFences(get(), 1, &fence, true, patience_nanoseconds_);
  if (result != VK_SUCCESS) loss_ = result;
  check(result, "to finish its work");
}

}  // namespace moe::vulkan
