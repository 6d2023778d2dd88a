#include "cuda/runtime/layer.h"

#include <algorithm>
#include <stdexcept>

namespace moe::gpu {
namespace {

std::span<const PackedSlice> slices_of(const PackedLayer& layer) { return {layer.slices, size_t(layer.slice_count)}; }

bool same_slice(const PackedSlice& a, const PackedSlice& b) {
  return std::ranges::equal(a.parts, b.parts, {}, &PackedRows::rows, &PackedRows::rows);
}

}  // namespace

Layer::Layer(const LayerSpec& spec)
    : workspace_(*spec.workspace),
      description_(spec.on_host ? *spec.on_host : *spec.to_upload),
      on_host_(spec.on_host),
      host_slots_on_host_(spec.host_slots, spec.host_slots + workspace_.spec.experts),
      device_experts_(spec.to_upload ? spec.to_upload->experts : 0) {
  for (const PackedSlice& slice : slices_of(description_)) expert_bytes_ += slice.expert_bytes;
  if ((spec.to_upload && !std::ranges::equal(slices_of(*spec.to_upload), slices_of(description_), same_slice)) ||
      (on_host_ && experts_per_load() == 0)) {
    throw std::runtime_error("this process's cores changed while experts were loading; start it again");
  }
  for (const Role role : {kGate, kUp, kDown}) {
    if (spec.kernels[role]) describe(spec, role);
  }
  device_slots_ = upload(spec.device_slots, workspace_.spec.experts);
  host_slots_ = upload(spec.host_slots, workspace_.spec.experts);
  bank_ = device_array<uint8_t>(device_experts_ * expert_bytes_);
  for (int slot = 0; slot < device_experts_; ++slot)
    copy_expert(*spec.to_upload, slot, bank_.get() + slot * expert_bytes_);
  check(cudaStreamSynchronize(workspace_.copies.get()), "uploading experts");

  // Copies from memory that is not pinned work too, only more slowly.
  for (const PackedSlice& slice : on_host_ ? slices_of(*on_host_) : std::span<const PackedSlice>()) {
    registrations_.push_back(pin(slice.bank, on_host_->experts * slice.expert_bytes, cudaHostRegisterDefault));
    is_pinned_ &= bool(registrations_.back());
  }
  description_.slices = nullptr;
}

template <class T>
DeviceArray<T> Layer::upload(const T* values, size_t count) const {
  DeviceArray<T> array = device_array<T>(count);
  if (count) {
    check(cudaMemcpyAsync(array.get(), values, count * sizeof(T), cudaMemcpyHostToDevice, workspace_.copies.get()),
          "uploading a table");
    check(cudaStreamSynchronize(workspace_.copies.get()), "uploading a table");
  }
  return array;
}

void Layer::describe(const LayerSpec& spec, Role role) {
  std::vector<StripOffsets> strips;
  size_t start = 0;
  for (const PackedSlice& slice : slices_of(description_)) {
    const PackedRows& part = slice.parts[role];
    for (int row = 0; row < part.rows; row += kStepColumns) {
      strips.push_back({.tiles = start + part.tiles_offset + row / kTileRows * part.tile_bytes,
                        .bias = start + part.bias_offset + row * sizeof(float),
                        .multiplier = start + part.multiplier_offset});
    }
    start += slice.expert_bytes;
  }
  Layout layout = description_.layouts[role];
  strips_[role] = upload(strips.data(), strips.size());
  codebooks_[role] = upload(layout.codebook, spec.codebook_bytes[role]);
  layout.codebook = codebooks_[role].get();
  kernels_[role] = spec.kernels[role];
  const PackedRows& any = description_.slices[0].parts[role];
  projections_[role] = {.layout = layout,
                        .strips = strips_[role].get(),
                        .tile_bytes = any.tile_bytes,
                        .block_bytes = kTileRows * kernels_[role]->block_bytes(layout.block_columns, layout.scale_type),
                        .has_bias = any.has_bias};
}

void Layer::copy_expert(const PackedLayer& from, int slot, uint8_t* to) const {
  for (const PackedSlice& slice : slices_of(from)) {
    check(cudaMemcpyAsync(to, slice.bank + slot * slice.expert_bytes, slice.expert_bytes, cudaMemcpyHostToDevice,
                          workspace_.copies.get()),
          "copying an expert");
    to += slice.expert_bytes;
  }
}

}  // namespace moe::gpu
