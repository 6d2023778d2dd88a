#include "vulkan/runtime/layer.h"

#include <algorithm>
#include <stdexcept>

namespace moe::vulkan {
namespace {

constexpr size_t kMaxExpertBytes = 1 << 30;          // every device allows an allocation of this size
constexpr uint32_t kMaxRows = 65535 * kStepColumns;  // and this many workgroups

template <class T>
std::span<const std::byte> bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

}  // namespace

Layer::Layer(const VulkanLayerSpec& spec)
    : workspace_(*spec.workspace),
      on_host_(spec.on_host),
      sizes_{workspace_.request.size(), uint32_t(spec.to_upload->layouts[kUp].columns),
             uint32_t(spec.to_upload->layouts[kUp].rows)},
      poison_(spec.computation.poison),
      slots_(spec.slots),
      device_slots_(spec.device_slots, spec.device_slots + spec.experts),
      host_slots_(spec.host_slots, spec.host_slots + spec.experts),
      counts_(spec.experts) {
  expert_bytes_ = spec.to_upload->expert_bytes();
  if (expert_bytes_ > kMaxExpertBytes || std::max(sizes_.width, sizes_.intermediate) > kMaxRows ||
      sizes_.pass_routes() == 0) {
    throw std::runtime_error("an expert is too large for Vulkan, at over 1 GiB or 2 million rows. Use the CPU.");
  }
  if (spec.slots == 0) return;
  Device& device = workspace_.device;
  bank_slots_ = std::max<size_t>(spec.bank_bytes / expert_bytes_, 1);
  for (size_t first = 0; first < size_t(spec.slots); first += bank_slots_)
    banks_.emplace_back(device, std::min(bank_slots_, spec.slots - first) * expert_bytes_);
  for (int slot = 0; slot < spec.slots; ++slot) upload(*spec.to_upload, spec.uploaded_slots[slot], place_of(slot));
  describe(*spec.to_upload, spec.computation.weight_on_input);
  const std::lock_guard lock(workspace_.mutex);
  for (size_t variant = 0; variant < std::size(kGroupRoutes); ++variant) record(spec, variant);
}

void Layer::upload(const PackedExperts& from, int slot, Place to,
                   const std::function<void()>& before_each_piece) const {
  for (const PackedSlice& slice : from.slices()) {
    workspace_.uploader.upload(slice.at(slot, 0), to, slice.expert_bytes, before_each_piece);
    to.offset += slice.expert_bytes;
  }
}

// A table says where each strip of 32 rows has its tiles, its bias and its multiplier, since that depends on its slice.
void Layer::describe(const PackedExperts& source, bool weight_on_input) {
  std::vector<Vector> strips;
  for (const Role role : {kGate, kUp, kDown}) {
    const Layout& layout = source.layouts[role];
    const PackedRows& any = source.slices()[0].parts[role];
    projections_[role] = {.strips = strips.size() * sizeof(Vector),
                          .rows = uint32_t(layout.rows),
                          .columns = uint32_t(layout.columns),
                          .block_columns = uint32_t(layout.block_columns),
                          .scale_type = uint32_t(layout.scale_type),
                          .tile_bytes = uint32_t(any.tile_bytes),
                          .has_bias = any.has_bias,
                          .is_down = role == kDown,
                          .is_weighted = (role == kDown) != weight_on_input};
    if (layout.codebook) std::copy_n(layout.codebook, sizeof(Projection::codebook), projections_[role].codebook);
    size_t start = 0;
    for (const PackedSlice& slice : source.slices()) {
      const PackedRows& part = slice.parts[role];
      for (int row = 0; row < part.rows; row += kStepColumns) {
        strips.push_back({uint32_t(start + part.tiles_offset + row / kTileRows * part.tile_bytes),
                          uint32_t(start + part.bias_offset + row * sizeof(float)),
                          uint32_t(start + part.multiplier_offset)});
      }
      start += slice.expert_bytes;
    }
  }
  strips_.emplace(workspace_.device, strips.size() * sizeof(Vector));
  workspace_.uploader.upload(strips.data(), {*strips_}, strips_->size());
  for (Projection& projection : projections_) projection.strips += strips_->address();
}

void Layer::record(const VulkanLayerSpec& spec, int variant) {
  Workspace& shared = workspace_;
  Commands& commands = variants_.emplace_back(shared.device);
  const auto multiply = [&](Role role, Wiring wiring) {
    if (poison_) {
      shared.dispatch(commands, shared.poison, wiring, kPoisoning);
      commands.barrier();
    }
    shared.dispatch(commands, shared.pipeline(spec.shaders[role], kGroupRoutes[variant]), wiring,
                    role == kDown ? kDownward : kGateOrUp, bytes_of(projections_[role]));
  };
  const struct {
    uint32_t intermediate;
    Activation activation;
  } activating{sizes_.intermediate, spec.computation.activation};

  commands.record([&] {
    shared.dispatch(commands, shared.receive, kRequestToJob, kReceiving);
    commands.barrier();
    if (spec.shaders[kGate].code) multiply(kGate, kJobToFirst);
    multiply(kUp, kJobToSecond);
    commands.barrier();
    shared.dispatch(commands, shared.activate, kFirstToSecond, kActivating, bytes_of(activating));
    commands.barrier();
    multiply(kDown, kSecondToFirst);
    if (poison_) shared.dispatch(commands, shared.poison, kFirstToResults, kPoisoning);
    commands.barrier();
    shared.dispatch(commands, shared.sum, kFirstToResults, kSumming, bytes_of(sizes_.width));
  });
}

void Layer::check_change(int expert, int slot) const {
  workspace_.device.check_usable();
  if (!on_host_ || size_t(on_host_->experts.slots) != host_slots_.size() || size_t(expert) >= host_slots_.size() ||
      slot < kNoSlot || slot >= slots_) {
    throw std::invalid_argument("the layer does not adapt, or has no such expert or slot");
  }
}

void Layer::remap(int expert, int slot) {
  check_change(expert, slot);
  const std::lock_guard lock(workspace_.mutex);
  device_slots_[expert] = slot;
  host_slots_[expert] = slot == kNoSlot ? expert : kNoSlot;
}

// A call holds the mutex throughout. Copies share its queue and read the same RAM as the CPU's share.
void Layer::upload_expert(int expert, int slot) const {
  upload(on_host_->experts, expert, place_of(slot), [&] { const std::lock_guard between_calls(workspace_.mutex); });
}

}  // namespace moe::vulkan
