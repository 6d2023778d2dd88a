// One layer's cache of stored experts in RAM.
#pragma once

#include <mutex>

#include "common/expert_cache.h"
#include "storage/expert_file.h"
#include "storage/slot.h"

namespace moe::storage {

class Pager;

// What Python gives to make a LayerCache.
struct LayerCacheSpec {
  ExpertFile file;
  const Bank* banks;  // by slice
  int32_t slots;
  uint8_t** starts;     // by slice and expert: where it is, while it is held
  const float* scores;  // by expert: how busy it was in earlier runs
};

// Counters of a layer's reads from the store.
struct DiskUsage {
  int64_t read_bytes, waited_nanoseconds, missed_routes, filled_slots;
};

// Which of a layer's experts are in RAM, and in what order a call gets them.
class LayerCache final : public ExpertCache {
 public:
  LayerCache(Pager& pager, const LayerCacheSpec& spec, int slices);

  bool begin(std::span<const int> routes, int64_t tokens) override;
  std::span<const int> next_wave() override;
  int64_t end() noexcept override;
  bool hold(int expert) noexcept override;
  void release(int expert) noexcept override;

  const ExpertFile& file() const { return file_; }
  // Names the layer that runs next, whose experts a prompt may read ahead.
  void precede(LayerCache& next) { next_layer_ = &next; }

  // The caller of all the functions below holds the pager's mutex.
  void set_on_gpu(int expert, bool is_on_gpu) { is_on_gpu_.at(expert) = is_on_gpu; }
  // Sets the scores of the GPU's experts, whose routes do not come here, from each expert's routes per token.
  void score_gpus_experts(const float* routes);
  std::span<const float> scores() const { return scores_; }
  DiskUsage usage() const;
  // Starts to read an absent expert if a slot is free, and returns whether it did.
  bool fill(int expert);
  // Records the outcome of reading a piece. After an expert's last piece, it checks the checksum.
  void finish_piece(Slot& slot, size_t bytes, uint64_t checksum, const std::string& error);

 private:
  static constexpr int kNoExpert = -1;

  void count(std::span<const int> routes, int64_t tokens);  // adds a call's routes to the scores
  void load(int expert, Slot& slot);
  void read_again_or_fail(Slot& slot);
  void vacate(Slot& slot);
  void drop_holds(std::vector<int>& experts);  // and empties the list
  void drop_hold(Slot& slot);
  void clear_ring();
  Slot* evict();  // returns the slot of the coldest idle expert, or null
  void start_reads();
  void read_ahead();
  void gather_wave();

  Pager& pager_;
  const ExpertFile file_;
  uint8_t** const starts_;
  Slots own_;  // the layer's slots, as opposed to the ring's
  LayerCache* next_layer_ = nullptr;
  std::vector<Slot*> slot_of_;  // by expert: one of its own or of the ring's, or null
  std::vector<float> scores_;
  std::vector<char> is_on_gpu_;
  DiskUsage usage_{};

  // The experts of the call that is under way: those in RAM, being read, without a slot yet, and being computed. The
  // call holds all but the unplaced ones.
  std::vector<int> present_, awaited_, unplaced_, wave_;
  bool is_prompt_ = false;
  bool has_misses_ = false;
  int next_to_read_ahead_ = kNoExpert;
  int64_t waited_nanoseconds_ = 0;
};

}  // namespace moe::storage
