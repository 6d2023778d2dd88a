#include "cuda/runtime/layer.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace moe::gpu {
namespace {

bool same_slice(const PackedSlice& a, const PackedSlice& b) {
  return std::ranges::equal(a.parts, b.parts, {}, &PackedRows::rows, &PackedRows::rows);
}

}  // namespace

Layer::Layer(const CudaLayerSpec& spec)
    : workspace_(*spec.workspace),
      computation_(spec.computation),
      on_host_(spec.on_host),
      host_slots_on_host_(spec.host_slots, spec.host_slots + workspace_.spec.experts),
      device_experts_(spec.device_experts),
      awake_microseconds_(spec.awake_microseconds),
      is_pipelined_(spec.is_pipelined),
      expert_bytes_(spec.to_upload->expert_bytes()) {
  if (on_host_ && (!std::ranges::equal(spec.to_upload->slices(), on_host_->experts.slices(), same_slice) ||
                   experts_per_load() == 0)) {
    throw std::runtime_error("this process's cores changed while experts were loading; start it again");
  }
  for (const Role role : {kGate, kUp, kDown}) {
    if (spec.kernels[role]) describe(spec, role);
  }
  device_slots_ = upload(spec.device_slots, workspace_.spec.experts);
  host_slots_ = upload(spec.host_slots, workspace_.spec.experts);
  start_counting();
  bank_ = device_array<uint8_t>(device_experts_ * expert_bytes_);
  for (int slot = 0; slot < device_experts_; ++slot)
    copy_from(*spec.to_upload, spec.uploaded_slots[slot], bank_.get() + slot * expert_bytes_, nullptr);
  check(cudaStreamSynchronize(workspace_.copies.get()), "uploading experts");
}

bool Layer::pin_experts() {
  std::vector<Registration> registrations;
  for (const PackedSlice& slice : on_host_->experts.slices()) {
    registrations.push_back(pin(slice.bank, slice.bank_bytes, cudaHostRegisterDefault));
    if (!registrations.back()) return false;
  }
  registrations_ = std::move(registrations);
  return true;
}

void Layer::unpin_experts() {
  check(cudaStreamSynchronize(workspace_.copies.get()), "waiting for copies");
  if (workspace_.uploads) check(cudaStreamSynchronize(workspace_.uploads.get()), "waiting for copies");
  registrations_.clear();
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

void Layer::describe(const CudaLayerSpec& spec, Role role) {
  std::vector<StripOffsets> strips;
  size_t start = 0;
  for (const PackedSlice& slice : spec.to_upload->slices()) {
    const PackedRows& part = slice.parts[role];
    for (int row = 0; row < part.rows; row += kStepColumns) {
      strips.push_back({.tiles = start + part.tiles_offset + row / kTileRows * part.tile_bytes,
                        .bias = start + part.bias_offset + row * sizeof(float),
                        .multiplier = start + part.multiplier_offset});
    }
    start += slice.expert_bytes;
  }
  Layout layout = spec.to_upload->layouts[role];
  strips_[role] = upload(strips.data(), strips.size());
  codebooks_[role] = upload(layout.codebook, spec.codebook_bytes[role]);
  layout.codebook = codebooks_[role].get();
  kernels_[role] = spec.kernels[role];
  const PackedRows& any = spec.to_upload->slices()[0].parts[role];
  projections_[role] = {.layout = layout,
                        .strips = strips_[role].get(),
                        .tile_bytes = any.tile_bytes,
                        .block_bytes = kTileRows * kernels_[role]->block_bytes(layout.block_columns, layout.scale_type),
                        .has_bias = any.has_bias};
}

void Layer::copy_expert(int slot, uint8_t* to) const {
  copy_from(on_host_->experts, slot, to, registrations_.empty() ? &*workspace_.ring : nullptr);
}

void Layer::copy_bank(int place, uint8_t* to) const {
  std::vector<PackedSlice> slices(on_host_->experts.slices().begin(), on_host_->experts.slices().end());
  for (PackedSlice& slice : slices) slice.starts = nullptr;
  copy_from({slices.data(), int(slices.size()), 0, {}}, place, to,
            registrations_.empty() ? &*workspace_.ring : nullptr);
}

void Layer::release_after_copies(const std::vector<int>& slots) const {
  using Held = std::pair<ExpertCache*, std::vector<int>>;
  if (!on_host_->experts.cache) return;
  const auto release = [](void* data) {
    const std::unique_ptr<Held> held(static_cast<Held*>(data));
    for (const int slot : held->second) held->first->release(slot);
  };
  auto held = std::make_unique<Held>(on_host_->experts.cache, slots);
  check(cudaLaunchHostFunc(workspace_.copies.get(), release, held.get()), "ordering copies");
  static_cast<void>(held.release());
}

void Layer::copy_from(const PackedExperts& from, int slot, uint8_t* to, Ring* through) const {
  const cudaStream_t copies = workspace_.copies.get();
  for (const PackedSlice& slice : from.slices()) {
    const uint8_t* start = slice.at(slot, 0);
    if (through) {
      through->copy(to, start, slice.expert_bytes, copies);
    } else {
      check(cudaMemcpyAsync(to, start, slice.expert_bytes, cudaMemcpyHostToDevice, copies), "copying an expert");
    }
    to += slice.expert_bytes;
  }
}

void Layer::start_counting() {
  try {
    counts_on_host_.emplace(route_counts_size() * sizeof(RouteCounts::Count));
  } catch (const std::runtime_error&) {
    if (on_host_) throw;
    return;
  }
  std::fill_n(counts_on_host_->on_host<RouteCounts::Count>(), route_counts_size(), 0);
  counts_ = upload(counts_on_host_->on_host<RouteCounts::Count>(), route_counts_size());
}

RouteCounts Layer::route_counts() const {
  if (!counts_) return {};
  return {counts_.get(), counts_on_host_->on_device(counts_on_host_->on_host<RouteCounts::Count>()), device_map()};
}

int64_t Layer::count_at(int index) const {
  if (!counts_) return 0;
  return __atomic_load_n(counts_on_host_->on_host<RouteCounts::Count>() + index, __ATOMIC_RELAXED);
}

RouteTotals Layer::route_totals() const {
  const int experts = workspace_.spec.experts;
  return {.resident = count_at(experts), .inactive = count_at(experts + 1), .streamed = streamed_routes_};
}

void Layer::read_counts_by_expert(int64_t* counts) const {
  for (int expert = 0; expert < workspace_.spec.experts; ++expert) counts[expert] = count_at(expert);
}

Remapping::Change Layer::change_for(int expert, int slot) const {
  return {device_slots_.get(), host_slots_.get(), expert, slot};
}

void Layer::upload_expert(int expert, int slot) const {
  const cudaStream_t uploads = workspace_.uploads.get();
  const Pacer& pacer = *workspace_.pacer;
  uint8_t* to = bank_.get() + slot * expert_bytes_;
  for (const PackedSlice& slice : on_host_->experts.slices()) {
    const uint8_t* from = slice.at(expert, 0);
    if (registrations_.empty()) {
      workspace_.upload_ring->copy(to, from, slice.expert_bytes, uploads, &pacer);
    } else {
      for (size_t done = 0, piece = workspace_.spec.piece_bytes; done < slice.expert_bytes; done += piece) {
        pacer.hold(uploads);
        check(cudaMemcpyAsync(to + done, from + done, std::min(piece, slice.expert_bytes - done),
                              cudaMemcpyHostToDevice, uploads),
              "copying an expert");
      }
    }
    to += slice.expert_bytes;
  }
}

void Layer::refill(const int32_t* experts) const {
  std::vector<int> wanted;
  std::vector<int> slot_of(workspace_.spec.experts);
  std::vector<int> routes(workspace_.spec.experts);
  for (int slot = 0; slot < device_experts_; ++slot) {
    if (experts[slot] == kNoSlot) continue;
    wanted.push_back(experts[slot]);
    slot_of[experts[slot]] = slot;
    routes[experts[slot]] = 1;
  }
  const auto copy = [&](std::span<const int> some) {
    for (const int expert : some) copy_expert(expert, bank_.get() + slot_of[expert] * expert_bytes_);
    check(cudaStreamSynchronize(workspace_.copies.get()), "uploading experts");
  };
  const auto end = [](ExpertCache* cache) { cache->end(); };
  const std::unique_ptr<ExpertCache, decltype(end)> cache(on_host_->experts.cache, end);
  if (!cache || cache->begin(routes, 0)) return copy(wanted);
  for (std::span<const int> wave; !(wave = cache->next_wave()).empty();) copy(wave);
}

void Layer::admit(const uint8_t* from, int expert, int evicted, int slot, cudaStream_t stream) {
  check(gpu::admit({from, bank_.get(), expert_bytes_, device_slots_.get(), host_slots_.get(), expert, evicted, slot},
                   stream),
        "swapping experts");
  note_change(expert, slot);
  note_change(evicted, kNoSlot);
}

}  // namespace moe::gpu
