// The Vulkan back end, for ctypes; see moe_plugin/vulkan/abi.py. Each function returns null or an error.
#include "bindings/guarded.h"
#include "vulkan/runtime/layer.h"

namespace moe::vulkan {

MOE_EXPORT const char* moe_vulkan_create_instance(const char* loader, Instance** instance) {
  return error_of([&] { *instance = new Instance(loader); });
}

MOE_EXPORT const char* moe_vulkan_count_adapters(const Instance* instance, int32_t* count) {
  return error_of([&] { *count = instance->count(); });
}

MOE_EXPORT const char* moe_vulkan_describe(const Instance* instance, int32_t index, Adapter* adapter) {
  return error_of([&] { *adapter = instance->describe(index); });
}

MOE_EXPORT const char* moe_vulkan_create_device(const Instance* instance, int32_t index, double patience_seconds,
                                                Device** device) {
  return error_of([&] {
    instance->check_process();
    *device = new Device(*instance, index, patience_seconds);
  });
}

MOE_EXPORT const char* moe_vulkan_free_bytes(const Device* device, int64_t* bytes) {
  return error_of([&] { *bytes = device->free_bytes(); });
}

MOE_EXPORT const char* moe_vulkan_create_buffer(Device* device, int64_t bytes, Buffer** buffer) {
  return error_of([&] { *buffer = new Buffer(*device, bytes); });
}

MOE_EXPORT const char* moe_vulkan_create_workspace(const WorkspaceSpec* spec, Workspace** workspace) {
  return error_of([&] { *workspace = new Workspace(*spec); });
}

// Copies the second half of a buffer to the first, and waits.
MOE_EXPORT const char* moe_vulkan_copy_half(Workspace* workspace, const Buffer* buffer) {
  return error_of([&] {
    workspace->device.check_usable();
    const std::lock_guard lock(workspace->mutex);
    workspace->copies.copy({*buffer, buffer->size() / 2}, {*buffer}, buffer->size() / 2);
  });
}

MOE_EXPORT const char* moe_vulkan_create_layer(const LayerSpec* spec, Layer** layer) {
  return error_of([&] { *layer = new Layer(*spec); });
}

MOE_EXPORT const char* moe_vulkan_destroy(Object* object) {
  return error_of([&] { delete object; });
}

MOE_EXPORT const char* moe_vulkan_forward(Layer* layer, const Batch* batch) {
  return error_of([&] { layer->forward(*batch); });
}

MOE_EXPORT const char* moe_vulkan_tally(const Layer* layer, int64_t* counts) {
  return error_of([&] { layer->tally(counts); });
}

MOE_EXPORT const char* moe_vulkan_stage(Layer* layer, int32_t expert, int64_t offset) {
  return error_of([&] { layer->stage(expert, offset); });
}

MOE_EXPORT const char* moe_vulkan_is_staged(Layer* layer, bool* is_staged) {
  return error_of([&] { *is_staged = layer->is_staged(); });
}

MOE_EXPORT const char* moe_vulkan_admit(Layer* layer, int32_t expert, int64_t offset, int32_t evicted) {
  return error_of([&] { layer->admit(expert, offset, evicted); });
}

}  // namespace moe::vulkan
