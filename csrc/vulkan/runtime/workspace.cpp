#include "vulkan/runtime/workspace.h"

namespace moe::vulkan {
namespace {

constexpr uint32_t kBindings = 3;  // job, source, target
constexpr VkDescriptorType kStorage = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER;
constexpr VkShaderStageFlagBits kCompute = VK_SHADER_STAGE_COMPUTE_BIT;

}  // namespace

Workspace::Workspace(const WorkspaceSpec& spec)
    : device(*spec.device),
      request(device, spec.buffer_bytes, Memory::kToDevice),
      results(device, spec.buffer_bytes, Memory::kFromDevice),
      uploader(device),
      copies(device),
      job_(device, spec.buffer_bytes),
      first_(device, spec.buffer_bytes),
      second_(device, spec.buffer_bytes) {
  const Functions& vk = device.vk;
  VkDescriptorSetLayoutBinding bindings[kBindings];
  for (uint32_t index = 0; index < kBindings; ++index) bindings[index] = {index, kStorage, 1, kCompute, nullptr};
  const VkDescriptorSetLayoutCreateInfo set_info{
      .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO, .bindingCount = kBindings, .pBindings = bindings};
  set_layout_ = device.make(vk.CreateDescriptorSetLayout, vk.DestroyDescriptorSetLayout, set_info, "to make a layout");
  const VkDescriptorSetLayout set_layout = set_layout_.get();
  const VkPushConstantRange arguments{kCompute, 0, 64};
  const VkPipelineLayoutCreateInfo info{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                        .setLayoutCount = 1,
                                        .pSetLayouts = &set_layout,
                                        .pushConstantRangeCount = 1,
                                        .pPushConstantRanges = &arguments};
  layout_ = device.make(vk.CreatePipelineLayout, vk.DestroyPipelineLayout, info, "to make a layout");
  wire();
  receive = pipeline(spec.receive);
  poison = pipeline(spec.poison);
  activate = pipeline(spec.activate);
  sum = pipeline(spec.sum);
}

void Workspace::wire() {
  const Functions& vk = device.vk;
  const VkDescriptorPoolSize size{kStorage, kWirings * kBindings};
  const VkDescriptorPoolCreateInfo pool_info{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
                                             .maxSets = kWirings,
                                             .poolSizeCount = 1,
                                             .pPoolSizes = &size};
  pool_ = device.make(vk.CreateDescriptorPool, vk.DestroyDescriptorPool, pool_info, "to make descriptors");
  const std::vector<VkDescriptorSetLayout> layouts(kWirings, set_layout_.get());
  const VkDescriptorSetAllocateInfo info{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
                                         .descriptorPool = pool_.get(),
                                         .descriptorSetCount = kWirings,
                                         .pSetLayouts = layouts.data()};
  check(vk.AllocateDescriptorSets(device.get(), &info, sets_), "to make descriptors");
  const Buffer* wirings[kWirings][kBindings] = {{&request, &request, &job_}, {&job_, &job_, &first_},
                                                {&job_, &job_, &second_},    {&job_, &first_, &second_},
                                                {&job_, &second_, &first_},  {&job_, &first_, &results}};
  for (int wiring = 0; wiring < kWirings; ++wiring) {
    for (uint32_t binding = 0; binding < kBindings; ++binding) {
      const VkDescriptorBufferInfo buffer{wirings[wiring][binding]->get(), 0, VK_WHOLE_SIZE};
      const VkWriteDescriptorSet write{.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                       .dstSet = sets_[wiring],
                                       .dstBinding = binding,
                                       .descriptorCount = 1,
                                       .descriptorType = kStorage,
                                       .pBufferInfo = &buffer};
      vk.UpdateDescriptorSets(device.get(), 1, &write, 0, nullptr);
    }
  }
}

VkPipeline Workspace::pipeline(Shader shader, uint32_t group_routes) {
  Owned<VkPipeline>& known = pipelines_[{std::string(shader.code, shader.bytes), group_routes}];
  if (known) return known.get();
  const Functions& vk = device.vk;
  std::vector<uint32_t> words(shader.bytes / 4);
  std::memcpy(words.data(), shader.code, 4 * words.size());
  const VkShaderModuleCreateInfo module_info{
      .sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, .codeSize = 4 * words.size(), .pCode = words.data()};
  const auto module = device.make(vk.CreateShaderModule, vk.DestroyShaderModule, module_info, "to load a shader");
  const VkSpecializationMapEntry entry{0, 0, sizeof group_routes};
  const VkSpecializationInfo constants{1, &entry, sizeof group_routes, &group_routes};
  const VkComputePipelineCreateInfo info{.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                         .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                                   .stage = kCompute,
                                                   .module = module.get(),
                                                   .pName = "main",
                                                   .pSpecializationInfo = &constants},
                                         .layout = layout_.get()};
  VkPipeline made;
  check(vk.CreateComputePipelines(device.get(), VK_NULL_HANDLE, 1, &info, nullptr, &made), "to compile a shader");
  known = device.own(made, vk.DestroyPipeline);
  return made;
}

void Workspace::dispatch(const Commands& commands, VkPipeline pipeline, Wiring wiring, Grid grid,
                         std::span<const std::byte> arguments) const {
  const Functions& vk = device.vk;
  constexpr VkPipelineBindPoint kPoint = VK_PIPELINE_BIND_POINT_COMPUTE;
  vk.CmdBindPipeline(commands.get(), kPoint, pipeline);
  vk.CmdBindDescriptorSets(commands.get(), kPoint, layout_.get(), 0, 1, &sets_[wiring], 0, nullptr);
  if (!arguments.empty())
    vk.CmdPushConstants(commands.get(), layout_.get(), kCompute, 0, arguments.size(), arguments.data());
  vk.CmdDispatchIndirect(commands.get(), request.get(), grid * sizeof(Vector));
}

}  // namespace moe::vulkan
