// All of the Vulkan back end that Python calls.
#include "common/c_api.h"
#include "vulkan/runtime/uploads.h"

namespace moe::vulkan {

MOE_COMMON_API();
MOE_STRUCT(RouteTotals, resident, inactive, streamed);
MOE_STRUCT(PhysicalDevice, name, type, lacks);
MOE_STRUCT(Shader, code, bytes);
MOE_STRUCT(WorkspaceSpec, device, buffer_bytes, receive, poison, activate, sum);
MOE_STRUCT(VulkanLayerSpec, workspace, computation, to_upload, on_host, uploaded_slots, device_slots, host_slots,
           experts, slots, bank_bytes, shaders);
MOE_STRUCT(SlotChange, layer, expert, slot);

MOE_API(moe_vulkan_create_instance, const char* loader, Instance** instance) {
  return error_of([&] { *instance = new Instance(loader); });
}

MOE_API(moe_vulkan_count_devices, const Instance* instance, int32_t* count) {
  return error_of([&] { *count = instance->count(); });
}

MOE_API(moe_vulkan_describe, const Instance* instance, int32_t index, PhysicalDevice* described) {
  return error_of([&] { *described = instance->describe(index); });
}

MOE_API(moe_vulkan_create_device, const Instance* instance, int32_t index, double patience_seconds, Device** device) {
  return error_of([&] {
    instance->check_process();
    *device = new Device(*instance, index, patience_seconds);
  });
}

MOE_API(moe_vulkan_free_bytes, const Device* device, int64_t* bytes) {
  return error_of([&] { *bytes = device->free_bytes(); });
}

MOE_API(moe_vulkan_create_buffer, Device* device, int64_t bytes, Buffer** buffer) {
  return error_of([&] { *buffer = new Buffer(*device, bytes); });
}

MOE_API(moe_vulkan_create_workspace, const WorkspaceSpec* spec, Workspace** workspace) {
  return error_of([&] { *workspace = new Workspace(*spec); });
}

// Copies the second half of a buffer to the first, and waits.
MOE_API(moe_vulkan_copy_half, Workspace* workspace, const Buffer* buffer) {
  return error_of([&] {
    workspace->device.check_usable();
    const std::lock_guard lock(workspace->mutex);
    workspace->copies.copy({*buffer, buffer->size() / 2}, {*buffer}, buffer->size() / 2);
  });
}

MOE_API(moe_vulkan_create_layer, const VulkanLayerSpec* spec, Layer** layer) {
  return error_of([&] { *layer = new Layer(*spec); });
}

MOE_API(moe_vulkan_destroy, Object* object) {
  return error_of([&] { delete object; });
}

MOE_API(moe_vulkan_forward, Layer* layer, const Batch* batch) {
  return error_of([&] { layer->forward(*batch); });
}

MOE_API(moe_vulkan_read_route_counts, const Layer* layer, int64_t* by_expert, RouteTotals* totals) {
  return error_of([&] {
    layer->read_counts_by_expert(by_expert);
    *totals = layer->route_totals();
  });
}

MOE_API(moe_vulkan_create_uploads, Layer* const* layers, size_t count, Uploads** uploads) {
  return error_of([&] { *uploads = new Uploads({layers, count}); });
}

MOE_API(moe_vulkan_read_all_counts, const Uploads* uploads, void* counts, size_t row_length) {
  return error_of([&] { uploads->read_route_counts(static_cast<int64_t*>(counts), row_length); });
}

MOE_API(moe_vulkan_remap, Uploads* uploads, const SlotChange* changes, size_t count) {
  return error_of([&] { uploads->remap({changes, count}); });
}

MOE_API(moe_vulkan_start_uploads, Uploads* uploads, const SlotChange* changes, size_t count, int64_t first_number) {
  return error_of([&] { uploads->start({changes, count}, first_number); });
}

MOE_API(moe_vulkan_last_arrived, Uploads* uploads, int64_t* number) {
  return error_of([&] { *number = uploads->last_arrived(); });
}

}  // namespace moe::vulkan
