// The buffers and pipelines of a Vulkan device.
#pragma once

#include <map>
#include <span>
#include <string>

#include "vulkan/device/resources.h"
#include "vulkan/runtime/pass.h"

namespace moe::vulkan {

// A compiled shader, as SPIR-V.
struct Shader {
  const char* code;
  int64_t bytes;
};

// What Python gives to make a Workspace.
struct WorkspaceSpec {
  Device* device;
  int64_t buffer_bytes;
  Shader receive, poison, activate, sum;
};

// Which buffers a stage reads and writes. Gate and then down write the first of two buffers, and up the second.
enum Wiring { kRequestToJob, kJobToFirst, kJobToSecond, kFirstToSecond, kSecondToFirst, kFirstToResults, kWirings };

// All that a device's layers share, whatever their shapes. Their calls take turns, by its mutex.
class Workspace : public Object {
 public:
  explicit Workspace(const WorkspaceSpec& spec);

  // Returns the shader's pipeline for groups of that many routes, which is made on first use.
  VkPipeline pipeline(Shader shader, uint32_t group_routes = 0);
  // Records a dispatch, whose size the device will read from the job.
  void dispatch(const Commands& commands, VkPipeline pipeline, Wiring wiring, Grid grid,
                std::span<const std::byte> arguments = {}) const;

  Device& device;
  std::mutex mutex;
  Buffer request, results;
  Uploader uploader;
  Commands copies;
  VkPipeline receive, poison, activate, sum;

 private:
  // Makes the descriptor set of each Wiring.
  void wire();

  Buffer job_, first_, second_;
  Owned<VkDescriptorSetLayout> set_layout_;
  Owned<VkPipelineLayout> layout_;
  Owned<VkDescriptorPool> pool_;
  VkDescriptorSet sets_[kWirings];
  std::map<std::pair<std::string, uint32_t>, Owned<VkPipeline>> pipelines_;
};

}  // namespace moe::vulkan
