#include "vulkan/device/instance.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstring>
#include <stdexcept>
#include <string>

namespace moe::vulkan {
namespace {

std::string explain(VkResult result) {
  switch (result) {
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
      return "out of device memory. Free some, or put fewer experts on the device.";
    case VK_ERROR_OUT_OF_HOST_MEMORY:
      return "out of host memory. Free some.";
    case VK_ERROR_DEVICE_LOST:
      return "the device was lost. Look in the kernel's log (dmesg) for a reset, and start the process again.";
    case VK_TIMEOUT:
      return "the device did not answer in time. Check what else uses it, and start the process again.";
    default:
      return "VkResult " + std::to_string(result) + ". Update the driver, and check it with `vulkaninfo --summary`.";
  }
}

}  // namespace

void check(VkResult result, const char* doing) {
  if (result != VK_SUCCESS) throw std::runtime_error(std::string("Vulkan failed ") + doing + ": " + explain(result));
}

Instance::Instance(const char* loader) : process_(getpid()) {
  void* library = dlopen(loader, RTLD_NOW | RTLD_LOCAL);  // never closed, since drivers keep threads
  const auto find = PFN_vkGetInstanceProcAddr(library ? dlsym(library, "vkGetInstanceProcAddr") : nullptr);
  if (!find) throw std::runtime_error(std::string(loader) + " is not a Vulkan loader. Install the loader again.");
  const VkApplicationInfo application{
      .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pApplicationName = "moe-plugin", .apiVersion = VK_API_VERSION_1_2};
  const VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
  VkInstance instance;
  VkResult result = PFN_vkCreateInstance(find(nullptr, "vkCreateInstance"))(&info, nullptr, &instance);
  if (result == VK_ERROR_INCOMPATIBLE_DRIVER) return;  // there is no driver
  check(result, "to start");
  instance_ = {instance, [this](VkInstance owned) { vk.DestroyInstance(owned, nullptr); }};
  bool is_whole = true;
#define MOE_FIND(name) is_whole &= bool(vk.name = PFN_vk##name(find(instance, "vk" #name)));
  MOE_VULKAN_FUNCTIONS(MOE_FIND)
#undef MOE_FIND
  if (!is_whole) throw std::runtime_error("the Vulkan loader is older than 1.2. Install a newer one.");

  uint32_t count = 0;
  result = vk.EnumeratePhysicalDevices(instance, &count, nullptr);
  if (result == VK_ERROR_INITIALIZATION_FAILED) return;  // no driver found its hardware
  check(result, "to list devices");
  devices_.resize(count);
  if (count) check(vk.EnumeratePhysicalDevices(instance, &count, devices_.data()), "to list devices");
}

void Instance::check_process() const {
  if (getpid() != process_) {
    throw std::runtime_error(
        "Vulkan cannot be used in a child forked after its first use. Start processes with 'spawn', or fork first.");
  }
}

PhysicalDevice Instance::describe(int index) const {
  check_process();
  VkPhysicalDeviceProperties properties;
  vk.GetPhysicalDeviceProperties(physical(index), &properties);
  PhysicalDevice described{.type = properties.deviceType, .lacks = "Vulkan 1.2"};
  std::memcpy(described.name, properties.deviceName, sizeof described.name);
  if (properties.apiVersion < VK_API_VERSION_1_2) return described;
  VkPhysicalDeviceVulkan12Features newer{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkPhysicalDeviceFeatures2 features{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, .pNext = &newer};
  vk.GetPhysicalDeviceFeatures2(physical(index), &features);
  described.lacks = !newer.bufferDeviceAddress  ? "the feature bufferDeviceAddress"
                    : compute_family(index) < 0 ? "a compute queue"
                                                : nullptr;
  return described;
}

// One without graphics is preferred, since work there does not hold up a display.
int Instance::compute_family(int index) const {
  uint32_t count = 0;
  vk.GetPhysicalDeviceQueueFamilyProperties(physical(index), &count, nullptr);
  std::vector<VkQueueFamilyProperties> families(count);
  vk.GetPhysicalDeviceQueueFamilyProperties(physical(index), &count, families.data());
  int found = -1;
  for (uint32_t family = 0; family < count; ++family) {
    const VkQueueFlags flags = families[family].queueFlags;
    if (flags & VK_QUEUE_COMPUTE_BIT && (found < 0 || !(flags & VK_QUEUE_GRAPHICS_BIT))) found = family;
  }
  return found;
}

}  // namespace moe::vulkan
