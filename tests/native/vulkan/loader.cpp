// A loader in front of the real one. It shows the first real device as any number of others, with the memory types of
// a discrete GPU, and lets a test watch calls and fail them. See tests/support/devices/vulkan.py.
#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <vulkan/vulkan_core.h>

#include <cstdio>
#include <cstring>
#include <string_view>

struct Pretence {
  int32_t type;
  uint32_t version;
  bool has_addresses;
};

extern "C" {
struct {
  int32_t (*hook)(const char* name, uint64_t first, uint64_t second);  // unless it returns zero, the call is not made
  int32_t count;
  Pretence devices[8];
  int64_t budget;
} controls;
}

namespace {

const auto find = PFN_vkGetInstanceProcAddr(dlsym(dlopen("libvulkan.so.1", RTLD_NOW), "vkGetInstanceProcAddr"));
VkInstance instance;
VkPhysicalDevice physical;

#define REAL(name) PFN_vk##name(find(instance, "vk" #name))
#define WATCH(first, second) \
  if (const int32_t result = controls.hook(__func__, uint64_t(first), uint64_t(second))) return VkResult(result)

Pretence& pretence(VkPhysicalDevice device) { return *reinterpret_cast<Pretence*>(device); }

VkResult EnumeratePhysicalDevices(VkInstance own, uint32_t* count, VkPhysicalDevice* devices) {
  instance = own;
  uint32_t one = 1;
  REAL(EnumeratePhysicalDevices)(own, &one, &physical);
  *count = controls.count;
  for (uint32_t index = 0; devices && index < *count; ++index)
    devices[index] = reinterpret_cast<VkPhysicalDevice>(&controls.devices[index]);
  return VK_SUCCESS;
}

void GetPhysicalDeviceProperties(VkPhysicalDevice device, VkPhysicalDeviceProperties* properties) {
  REAL(GetPhysicalDeviceProperties)(physical, properties);
  properties->deviceType = VkPhysicalDeviceType(pretence(device).type);
  properties->apiVersion = pretence(device).version;
  std::snprintf(properties->deviceName, sizeof properties->deviceName, "card %td",
                &pretence(device) - controls.devices);
}

void GetPhysicalDeviceFeatures2(VkPhysicalDevice device, VkPhysicalDeviceFeatures2* features) {
  REAL(GetPhysicalDeviceFeatures2)(physical, features);
  static_cast<VkPhysicalDeviceVulkan12Features*>(features->pNext)->bufferDeviceAddress = pretence(device).has_addresses;
}

void GetPhysicalDeviceQueueFamilyProperties(VkPhysicalDevice, uint32_t* count, VkQueueFamilyProperties* families) {
  REAL(GetPhysicalDeviceQueueFamilyProperties)(physical, count, families);
}

VkResult EnumerateDeviceExtensionProperties(VkPhysicalDevice, const char*, uint32_t* count,
                                            VkExtensionProperties* all) {
  *count = 1;
  if (all) std::strcpy(all->extensionName, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
  return VK_SUCCESS;
}

VkResult CreateDevice(VkPhysicalDevice, const VkDeviceCreateInfo* info, const VkAllocationCallbacks*,
                      VkDevice* device) {
  VkDeviceCreateInfo real = *info;
  real.enabledExtensionCount = 0;
  return REAL(CreateDevice)(physical, &real, nullptr, device);
}

constexpr VkMemoryPropertyFlags kMappable = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;

void GetPhysicalDeviceMemoryProperties2(VkPhysicalDevice, VkPhysicalDeviceMemoryProperties2* memory) {
  memory->memoryProperties = {5,
                              {{0, 0},
                               {VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 1},
                               {kMappable, 0},
                               {kMappable | VK_MEMORY_PROPERTY_HOST_CACHED_BIT, 0},
                               {kMappable | VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 2}},
                              3,
                              {{1ull << 36}, {1ull << 34}, {1 << 28}}};
  if (auto* budget = static_cast<VkPhysicalDeviceMemoryBudgetPropertiesEXT*>(memory->pNext)) {
    budget->heapUsage[1] = 1 << 30;
    budget->heapBudget[1] = budget->heapUsage[1] + controls.budget;
  }
}

void GetBufferMemoryRequirements(VkDevice device, VkBuffer buffer, VkMemoryRequirements* needs) {
  REAL(GetBufferMemoryRequirements)(device, buffer, needs);
  needs->memoryTypeBits = 31;
}

// All of it really has the first type that can be mapped.
VkResult AllocateMemory(VkDevice device, const VkMemoryAllocateInfo* info, const VkAllocationCallbacks*,
                        VkDeviceMemory* memory) {
  WATCH(info->allocationSize, info->memoryTypeIndex);
  VkPhysicalDeviceMemoryProperties types;
  REAL(GetPhysicalDeviceMemoryProperties)(physical, &types);
  VkMemoryAllocateInfo real = *info;
  real.memoryTypeIndex = 0;
  while ((types.memoryTypes[real.memoryTypeIndex].propertyFlags & kMappable) != kMappable) ++real.memoryTypeIndex;
  return REAL(AllocateMemory)(device, &real, nullptr, memory);
}

void FreeMemory(VkDevice device, VkDeviceMemory memory, const VkAllocationCallbacks*) {
  controls.hook(__func__, 0, 0);
  REAL(FreeMemory)(device, memory, nullptr);
}

VkResult BeginCommandBuffer(VkCommandBuffer commands, const VkCommandBufferBeginInfo* info) {
  WATCH(commands, 0);
  return REAL(BeginCommandBuffer)(commands, info);
}

template <class... Rest>
void CmdPipelineBarrier(VkCommandBuffer commands, Rest... rest) {
  if (!controls.hook("CmdPipelineBarrier", 0, 0)) REAL(CmdPipelineBarrier)(commands, rest...);
}

VkResult QueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo* submits, VkFence fence) {
  WATCH(submits->pCommandBuffers[0], 0);
  return REAL(QueueSubmit)(queue, count, submits, fence);
}

VkResult WaitForFences(VkDevice device, uint32_t count, const VkFence* fences, VkBool32 all, uint64_t timeout) {
  WATCH(timeout, 0);
  return REAL(WaitForFences)(device, count, fences, all, timeout);
}

}  // namespace

extern "C" PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance own, const char* name) {
#define OFFER(function) \
  if (std::string_view(name) == "vk" #function) return PFN_vkVoidFunction(PFN_vk##function(function))
  OFFER(AllocateMemory);
  OFFER(BeginCommandBuffer);
  OFFER(CmdPipelineBarrier);
  OFFER(CreateDevice);
  OFFER(EnumerateDeviceExtensionProperties);
  OFFER(EnumeratePhysicalDevices);
  OFFER(FreeMemory);
  OFFER(GetBufferMemoryRequirements);
  OFFER(GetPhysicalDeviceFeatures2);
  OFFER(GetPhysicalDeviceMemoryProperties2);
  OFFER(GetPhysicalDeviceProperties);
  OFFER(GetPhysicalDeviceQueueFamilyProperties);
  OFFER(QueueSubmit);
  OFFER(WaitForFences);
  return find(own, name);
}
