#include "vulkan/device/resources.h"

#include <algorithm>
#include <cstring>

namespace moe::vulkan {

Buffer::Buffer(Device& device, size_t bytes, Memory kind) : size_(bytes) {
  device.check_usable();
  const Functions& vk = device.vk;
  const VkBufferCreateInfo info{.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                .size = bytes,
                                .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT |
                                         VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_INDIRECT_BUFFER_BIT |
                                         VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT};
  buffer_ = device.make(vk.CreateBuffer, vk.DestroyBuffer, info, "to make a buffer");
  VkMemoryRequirements needs;
  vk.GetBufferMemoryRequirements(device.get(), get(), &needs);
  memory_ = device.allocate(needs, kind);
  check(vk.BindBufferMemory(device.get(), get(), memory_.get(), 0), "to make a buffer");
  const VkBufferDeviceAddressInfo which{.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, .buffer = get()};
  address_ = vk.GetBufferDeviceAddress(device.get(), &which);
  if (kind != Memory::kDevice) check(vk.MapMemory(device.get(), memory_.get(), 0, bytes, 0, &mapped_), "to map memory");
}

Commands::Commands(Device& device) : device_(device) {
  const Functions& vk = device.vk;
  const char* doing = "to make a command buffer";
  pool_ =
      device.make(vk.CreateCommandPool, vk.DestroyCommandPool,
                  {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, .queueFamilyIndex = device.family()}, doing);
  fence_ = device.make(vk.CreateFence, vk.DestroyFence, {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO}, doing);
  const VkCommandBufferAllocateInfo info{
      .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, .commandPool = pool_.get(), .commandBufferCount = 1};
  check(vk.AllocateCommandBuffers(device.get(), &info, &commands_), doing);
}

void Commands::record(const std::function<void()>& body) {
  device_.check_usable();
  const VkCommandBufferBeginInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  check(device_.vk.ResetCommandPool(device_.get(), pool_.get(), 0), "to record commands");
  check(device_.vk.BeginCommandBuffer(commands_, &info), "to record commands");
  barrier();
  body();
  const VkMemoryBarrier to_host{.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                                .srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT,
                                .dstAccessMask = VK_ACCESS_HOST_READ_BIT};
  device_.vk.CmdPipelineBarrier(commands_, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_PIPELINE_STAGE_HOST_BIT, 0, 1,
                                &to_host, 0, nullptr, 0, nullptr);
  check(device_.vk.EndCommandBuffer(commands_), "to record commands");
}

void Commands::barrier() const {
  constexpr VkPipelineStageFlags kStages = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
  constexpr VkAccessFlags kWrites = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
  const VkMemoryBarrier all{.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                            .srcAccessMask = kWrites,
                            .dstAccessMask = kWrites | VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT};
  device_.vk.CmdPipelineBarrier(commands_, kStages, kStages, 0, 1, &all, 0, nullptr, 0, nullptr);
}

void Commands::copy(Place from, Place to, size_t bytes) {
  const VkBufferCopy region{from.offset, to.offset, bytes};
  record([&] { device_.vk.CmdCopyBuffer(commands_, from.buffer.get(), to.buffer.get(), 1, &region); });
  submit();
  wait();
}

void Uploader::upload(const void* from, Place to, size_t bytes, const std::function<void()>& before_each_piece) {
  for (size_t done = 0; done < bytes; done += piece_.size()) {
    before_each_piece();
    const std::lock_guard lock(mutex_);
    const size_t size = std::min(piece_.size(), bytes - done);
    std::memcpy(piece_.mapped(), static_cast<const uint8_t*>(from) + done, size);
    commands_.copy({piece_}, to + done, size);
  }
}

}  // namespace moe::vulkan
