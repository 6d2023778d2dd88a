// Reads stored experts from disk into the slots of a model's layers.
#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "storage/layer_cache.h"

namespace moe::storage {

// What Python gives to make a Pager.
struct PagerSpec {
  const LayerCacheSpec* layers;  // in the order in which they run
  int32_t layer_count, slices;
  const Bank* ring;  // by slice, with slots that fit every layer's experts
  int32_t ring_slots;
  int32_t readers;
  size_t piece_bytes;
  uint8_t* buffers;     // a piece for each reader
  const int32_t* cpus;  // on which they may run
  int32_t cpu_count;
  double patience_seconds;  // without progress, after which a read counts as stalled
};

struct ExpertOfLayer {
  int32_t layer, expert;
};

// What the layers of a model share: the threads that read the disk, and the ring for experts that are not kept.
class Pager {
 public:
  explicit Pager(const PagerSpec& spec);
  ~Pager();

  LayerCache& layer(int index) { return layers_.at(index); }
  double patience_seconds() const { return spec_.patience_seconds; }
  // Stops the readers. Returns false if one is stuck in a read, and then nothing may be freed.
  bool stop();

  std::mutex mutex;  // which guards every layer too. The caller of all that follows holds it.
  Slots ring;

  // Fills free slots in this order, whenever no call needs the drive.
  void start_filling(std::span<const ExpertOfLayer> order);
  void pause_filling() { ++pauses_; }
  void resume_filling();
  bool is_busy() const { return !to_fill_.empty() || !queue_.empty() || reading_; }

  // Queues the pieces of a slot's expert.
  void read(Slot& slot);
  // Waits until an expert has been read. Returns false if no piece at all has been read for `patience_seconds`.
  bool wait_for_an_expert(std::unique_lock<std::mutex>& lock);

  // Keeps the first failure of a read that no call was waiting for, which `problem` returns.
  void note(const std::string& problem);
  const std::string& problem() const { return problem_; }

 private:
  void serve(uint8_t* buffer);  // a reader's loop
  bool find_work();

  const PagerSpec spec_;
  std::deque<LayerCache> layers_;
  std::deque<std::pair<Slot*, Piece>> queue_;
  std::deque<ExpertOfLayer> to_fill_;
  int pauses_ = 0;
  int reading_ = 0;
  uint64_t pieces_read_ = 0;
  uint64_t experts_read_ = 0;
  bool is_stopping_ = false;
  std::string problem_;
  std::condition_variable work_, arrival_;
  std::vector<std::thread> readers_;
};

}  // namespace moe::storage
