#include "storage/layer_cache.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "storage/pager.h"

namespace moe::storage {
namespace {

// A larger batch is taken for a prompt. It uses most experts once, so evicting for it would only lose the hot ones.
constexpr int kMostDecodeTokens = 32;
constexpr float kHalfLifeTokens = 64;
constexpr float kLeastScore = 1e-20f;  // subnormal numbers would be slow
constexpr int kWavesInRing = 4;        // one is computed while the others are read

}  // namespace

LayerCache::LayerCache(Pager& pager, const LayerCacheSpec& spec, int slices)
    : pager_(pager),
      file_(spec.file),
      starts_(spec.starts),
      own_({spec.banks, size_t(slices)}, spec.slots),
      slot_of_(file_.experts),
      scores_(spec.scores, spec.scores + file_.experts),
      is_on_gpu_(file_.experts) {}

bool LayerCache::begin(std::span<const int> routes, int64_t tokens) {
  const std::lock_guard lock(pager_.mutex);
  count(routes, tokens);
  int unused = 0;  // of the absent experts
  for (int expert = 0; expert < file_.experts; ++expert) {
    Slot* slot = slot_of_[expert];
    const bool is_present = slot && own_.owns(*slot) && !slot->is_loading();
    if (!routes[expert]) {
      unused += !is_present && !is_on_gpu_[expert];
      continue;
    }
    if (slot) ++slot->holds;
    (is_present ? present_ : slot ? awaited_ : unplaced_).push_back(expert);
    if (!is_present) usage_.missed_routes += routes[expert];
  }
  const int missed = awaited_.size() + unplaced_.size();
  is_prompt_ = tokens > kMostDecodeTokens;
  waited_nanoseconds_ = 0;
  // A prompt that uses most of this layer's absent experts will use most of the next one's.
  const bool reads_ahead = is_prompt_ && next_layer_ && next_layer_->own_.free.empty() && 3 * unused <= missed;
  next_to_read_ahead_ = reads_ahead ? 0 : kNoExpert;
  has_misses_ = missed > 0;
  if (has_misses_) pager_.pause_filling();
  std::ranges::sort(unplaced_, std::greater(), [&](int expert) { return scores_[expert]; });
  clear_ring();
  start_reads();
  return !has_misses_;
}

// The GPU's experts keep their scores, since their routes do not come here.
void LayerCache::count(std::span<const int> routes, int64_t tokens) {
  if (tokens == 0) return;
  const float counted = std::min<int64_t>(tokens, kMostDecodeTokens);
  const float kept = std::exp2(-counted / kHalfLifeTokens);
  const float weight = counted / tokens;
  for (int expert = 0; expert < file_.experts; ++expert) {
    if (!is_on_gpu_[expert]) scores_[expert] = std::max(scores_[expert] * kept + routes[expert] * weight, kLeastScore);
  }
}

// As `count` would have them after a long time at that rate.
void LayerCache::score_gpus_experts(const float* routes) {
  for (int expert = 0; expert < file_.experts; ++expert) {
    if (is_on_gpu_[expert])
      scores_[expert] = std::max(routes[expert] / (1 - std::exp2(-1 / kHalfLifeTokens)), kLeastScore);
  }
}

std::span<const int> LayerCache::next_wave() {
  std::unique_lock lock(pager_.mutex);
  drop_holds(wave_);
  for (;;) {
    start_reads();
    gather_wave();
    if (!wave_.empty() || (awaited_.empty() && unplaced_.empty())) return wave_;
    const auto start = std::chrono::steady_clock::now();
    const bool has_arrived = pager_.wait_for_an_expert(lock);
    waited_nanoseconds_ += std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
    if (!has_arrived) {
      throw std::runtime_error("reading " + std::string(file_.path) + " has stalled for " +
                               std::to_string(int(pager_.patience_seconds())) +
                               " s. Check the drive, or put --moe-store on a local one, and restart the server.");
    }
  }
}

// While reads are waiting for the ring, waves are small and empty the ring first, so that the drive never stands idle.
void LayerCache::gather_wave() {
  const bool is_ring_wanted = !unplaced_.empty() || next_to_read_ahead_ != kNoExpert;
  const size_t most = is_ring_wanted ? std::max<size_t>(pager_.ring.all.size() / kWavesInRing, 1) : file_.experts;
  for (auto expert = awaited_.begin(); expert != awaited_.end() && wave_.size() < most;) {
    const Slot& slot = *slot_of_[*expert];
    if (slot.is_loading()) {
      ++expert;
      continue;
    }
    if (!slot.error.empty()) throw std::runtime_error(slot.error);
    wave_.push_back(*expert);
    expert = awaited_.erase(expert);
  }
  if (is_ring_wanted && !wave_.empty()) return;
  for (; !present_.empty() && wave_.size() < most; present_.pop_back()) wave_.push_back(present_.back());
}

int64_t LayerCache::end() noexcept {
  const std::lock_guard lock(pager_.mutex);
  for (std::vector<int>* experts : {&present_, &awaited_, &wave_}) drop_holds(*experts);
  unplaced_.clear();
  if (has_misses_) pager_.resume_filling();
  usage_.waited_nanoseconds += waited_nanoseconds_;
  return waited_nanoseconds_;
}

// The hottest misses get the layer's own slots, and the rest pass through the ring.
void LayerCache::start_reads() {
  auto expert = unplaced_.begin();
  for (; expert != unplaced_.end(); ++expert) {
    Slot* slot = own_.take();
    if (!slot && !is_prompt_) slot = evict();
    if (!slot && pager_.ring.free.empty()) clear_ring();
    if (!slot) slot = pager_.ring.take();
    if (!slot) break;
    load(*expert, *slot);
    ++slot->holds;
    awaited_.push_back(*expert);
  }
  unplaced_.erase(unplaced_.begin(), expert);
  if (unplaced_.empty() && next_to_read_ahead_ != kNoExpert) read_ahead();
}

void LayerCache::read_ahead() {
  LayerCache& next = *next_layer_;
  for (int& expert = next_to_read_ahead_; expert < next.file_.experts; ++expert) {
    if (next.slot_of_[expert] || next.is_on_gpu_[expert]) continue;
    Slot* slot = pager_.ring.take();
    if (!slot) return;
    next.load(expert, *slot);
  }
  next_to_read_ahead_ = kNoExpert;
}

// Drops what was read ahead and then not wanted.
void LayerCache::clear_ring() {
  if (pager_.ring.free.size() == pager_.ring.all.size()) return;
  for (Slot& slot : pager_.ring.all) {
    if (slot.is_idle()) slot.layer->vacate(slot);
  }
}

Slot* LayerCache::evict() {
  const auto worth = [&](const Slot& slot) { return is_on_gpu_[slot.expert] ? -1 : scores_[slot.expert]; };
  Slot* coldest = nullptr;
  for (Slot& slot : own_.all) {
    if (slot.is_idle() && (!coldest || worth(slot) < worth(*coldest))) coldest = &slot;
  }
  if (coldest) vacate(*coldest);
  return own_.take();
}

bool LayerCache::fill(int expert) {
  Slot* slot = slot_of_[expert] ? nullptr : own_.take();
  if (slot) load(expert, *slot);
  return slot;
}

void LayerCache::load(int expert, Slot& slot) {
  slot.layer = this;
  slot.expert = expert;
  slot.checksum = 0;
  slot.failed_reads = 0;
  slot.do_failures_agree = true;
  slot_of_[expert] = &slot;
  for (size_t slice = 0; slice < slot.slices.size(); ++slice)
    starts_[slice * file_.experts + expert] = slot.slices[slice];
  pager_.read(slot);
}

void LayerCache::finish_piece(Slot& slot, size_t bytes, uint64_t checksum, const std::string& error) {
  slot.checksum += checksum;
  if (error.empty()) usage_.read_bytes += bytes;
  if (slot.error.empty()) slot.error = error;
  if (--slot.pieces_left) return;
  if (slot.error.empty() && slot.checksum != file_.checksums[slot.expert]) read_again_or_fail(slot);
  if (slot.error.empty() || slot.holds) return;
  pager_.note(slot.error);  // no call is there to fail, and the next that needs the expert will read it again
  vacate(slot);
}

// A cable or RAM can garble the read of a sound file, which may be the only copy of these weights.
void LayerCache::read_again_or_fail(Slot& slot) {
  if (slot.failed_reads > 0 && slot.checksum != slot.failed_checksum) slot.do_failures_agree = false;
  ++slot.failed_reads;
  slot.failed_checksum = std::exchange(slot.checksum, 0);
  const std::string expert = "expert " + std::to_string(slot.expert);
  if (slot.failed_reads < kReadAttempts) {
    forget_cached_pages(file_);
    pager_.read(slot);
  } else if (slot.do_failures_agree) {
    slot.error = discard(file_, "is damaged: " + expert + " fails its checksum");
  } else {
    slot.error = std::string(file_.path) + " gives other bytes for " + expert +
                 " at each read. It may be sound, and has been kept. Check the drive, its cable and the RAM.";
  }
}

void LayerCache::vacate(Slot& slot) {
  slot_of_[slot.expert] = nullptr;
  slot.layer = nullptr;
  slot.error.clear();
  slot.free_list->push_back(&slot);
}

void LayerCache::drop_holds(std::vector<int>& experts) {
  for (const int expert : experts) drop_hold(*slot_of_[expert]);
  experts.clear();
}

void LayerCache::drop_hold(Slot& slot) {
  --slot.holds;
  if (slot.is_idle() && (!own_.owns(slot) || !slot.error.empty())) vacate(slot);
}

bool LayerCache::hold(int expert) noexcept {
  const std::lock_guard lock(pager_.mutex);
  Slot* slot = slot_of_[expert];
  const bool is_in_ram = slot && own_.owns(*slot) && !slot->is_loading() && slot->error.empty();
  if (is_in_ram) ++slot->holds;
  return is_in_ram;
}

void LayerCache::release(int expert) noexcept {
  const std::lock_guard lock(pager_.mutex);
  drop_hold(*slot_of_[expert]);
}

DiskUsage LayerCache::usage() const {
  DiskUsage usage = usage_;
  usage.filled_slots =
      std::ranges::count_if(own_.all, [](const Slot& slot) { return slot.layer && !slot.is_loading(); });
  return usage;
}

}  // namespace moe::storage
