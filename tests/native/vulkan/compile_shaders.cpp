// Has the first Vulkan device's driver compile shaders, and runs none: compile_shaders FILE.spv...
// It prints the device's name, and then a line for each statistic: file, routes in a group, name and value, with tabs.
#include <vulkan/vulkan_core.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <vector>

#include "vulkan/runtime/pass.h"

namespace {

void require(VkResult result, const char* doing) {
  if (result >= VK_SUCCESS) return;
  std::cerr << "Vulkan failed to " << doing << ": VkResult " << result << '\n';
  std::exit(1);
}

VkPhysicalDevice first_device() {
  const VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .apiVersion = VK_API_VERSION_1_2};
  const VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
  VkInstance instance;
  require(vkCreateInstance(&info, nullptr, &instance), "start");
  uint32_t count = 1;
  VkPhysicalDevice physical;
  require(vkEnumeratePhysicalDevices(instance, &count, &physical), "list devices");
  require(count == 0 ? VK_ERROR_INITIALIZATION_FAILED : VK_SUCCESS, "find a device");
  return physical;
}

VkDevice open_with_statistics(VkPhysicalDevice physical) {
  VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR statistics{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR,
      .pipelineExecutableInfo = true};
  const VkPhysicalDeviceVulkan12Features features{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
                                                  .pNext = &statistics,
                                                  .bufferDeviceAddress = true};
  const float priority = 1;
  const VkDeviceQueueCreateInfo queue{
      .sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, .queueCount = 1, .pQueuePriorities = &priority};
  const char* extension = VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME;
  const VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                .pNext = &features,
                                .queueCreateInfoCount = 1,
                                .pQueueCreateInfos = &queue,
                                .enabledExtensionCount = 1,
                                .ppEnabledExtensionNames = &extension};
  VkDevice device;
  require(vkCreateDevice(physical, &info, nullptr, &device), "open the device");
  return device;
}

// The layout that csrc/vulkan/runtime/workspace.cpp gives every shader.
VkPipelineLayout make_layout(VkDevice device) {
  std::vector<VkDescriptorSetLayoutBinding> bindings;
  for (uint32_t index = 0; index < 3; ++index) {
    bindings.push_back({index, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT});
  }
  const VkDescriptorSetLayoutCreateInfo set_info{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
                                                 .bindingCount = uint32_t(bindings.size()),
                                                 .pBindings = bindings.data()};
  VkDescriptorSetLayout set;
  require(vkCreateDescriptorSetLayout(device, &set_info, nullptr, &set), "make a layout");
  const VkPushConstantRange arguments{VK_SHADER_STAGE_COMPUTE_BIT, 0, 64};
  const VkPipelineLayoutCreateInfo info{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                        .setLayoutCount = 1,
                                        .pSetLayouts = &set,
                                        .pushConstantRangeCount = 1,
                                        .pPushConstantRanges = &arguments};
  VkPipelineLayout layout;
  require(vkCreatePipelineLayout(device, &info, nullptr, &layout), "make a layout");
  return layout;
}

VkShaderModule load(VkDevice device, const char* path) {
  const size_t bytes = std::filesystem::file_size(path);
  std::vector<uint32_t> words(bytes / sizeof(uint32_t));
  std::ifstream(path, std::ios::binary).read(reinterpret_cast<char*>(words.data()), bytes);
  const VkShaderModuleCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, .codeSize = bytes, .pCode = words.data()};
  VkShaderModule module;
  require(vkCreateShaderModule(device, &info, nullptr, &module), "load a shader");
  return module;
}

VkPipeline compile(VkDevice device, VkPipelineLayout layout, VkShaderModule module, uint32_t group_routes) {
  const VkSpecializationMapEntry entry{0, 0, sizeof group_routes};
  const VkSpecializationInfo constants{1, &entry, sizeof group_routes, &group_routes};
  const VkComputePipelineCreateInfo info{.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                         .flags = VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR,
                                         .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                                   .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                                                   .module = module,
                                                   .pName = "main",
                                                   .pSpecializationInfo = &constants},
                                         .layout = layout};
  VkPipeline pipeline;
  require(vkCreateComputePipelines(device, VK_NULL_HANDLE, 1, &info, nullptr, &pipeline), "compile a shader");
  return pipeline;
}

std::vector<VkPipelineExecutableStatisticKHR> statistics_of(VkDevice device, VkPipeline pipeline) {
  const auto get = reinterpret_cast<PFN_vkGetPipelineExecutableStatisticsKHR>(
      vkGetDeviceProcAddr(device, "vkGetPipelineExecutableStatisticsKHR"));
  const VkPipelineExecutableInfoKHR which{.sType = VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INFO_KHR,
                                          .pipeline = pipeline};
  uint32_t count = 0;
  require(get(device, &which, &count, nullptr), "count statistics");
  std::vector<VkPipelineExecutableStatisticKHR> statistics(
      count, {.sType = VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR});
  require(get(device, &which, &count, statistics.data()), "read statistics");
  return statistics;
}

}  // namespace

int main(int count, char** arguments) {
  const VkPhysicalDevice physical = first_device();
  VkPhysicalDeviceProperties properties;
  vkGetPhysicalDeviceProperties(physical, &properties);
  std::cout << properties.deviceName << '\n';

  const VkDevice device = open_with_statistics(physical);
  const VkPipelineLayout layout = make_layout(device);
  for (const char* path : std::span(arguments + 1, count - 1)) {
    const VkShaderModule module = load(device, path);
    for (const uint32_t group_routes : moe::vulkan::kGroupRoutes) {
      for (const auto& statistic : statistics_of(device, compile(device, layout, module, group_routes))) {
        std::cout << path << '\t' << group_routes << '\t' << statistic.name << '\t' << statistic.value.u64 << '\n';
      }
    }
  }
}
