#include "storage/pager.h"

#include <pthread.h>

#include <stdexcept>

#include "formats/layout.h"
#include "storage/checksum.h"

namespace moe::storage {
namespace {

constexpr std::chrono::duration<double> kNap{0.1};
constexpr std::chrono::seconds kTimeToStop{2};

}  // namespace

Pager::Pager(const PagerSpec& spec) : ring({spec.ring, size_t(spec.slices)}, spec.ring_slots), spec_(spec) {
  for (const LayerCacheSpec& own : std::span(spec.layers, spec.layer_count))
    layers_.emplace_back(*this, own, spec.slices);
  for (int index = 1; index < spec.layer_count; ++index) layers_[index - 1].precede(layers_[index]);
  // A thread inherits its creator's mask, which an OpenMP binding may have narrowed to one CPU.
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  for (const int cpu : std::span(spec.cpus, spec.cpu_count)) CPU_SET(cpu, &cpus);
  try {
    for (int index = 0; index < spec.readers; ++index) {
      std::thread& reader = readers_.emplace_back(&Pager::serve, this, spec.buffers + index * spec.piece_bytes);
      pthread_setaffinity_np(reader.native_handle(), sizeof cpus, &cpus);
      pthread_setname_np(reader.native_handle(), "moe-reader");
    }
  } catch (const std::system_error&) {
    // Fewer will do.
    if (readers_.empty())
      throw std::runtime_error("the system refused another thread; raise the limit (ulimit -u, or the container's)");
  }
}

Pager::~Pager() {
  stop();
  for (std::thread& reader : readers_) reader.join();
}

bool Pager::stop() {
  std::unique_lock lock(mutex);
  is_stopping_ = true;
  work_.notify_all();
  return arrival_.wait_for(lock, kTimeToStop, [&] { return !reading_; });
}

void Pager::start_filling(std::span<const ExpertOfLayer> order) {
  to_fill_.assign(order.begin(), order.end());
  work_.notify_one();
}

void Pager::resume_filling() {
  if (--pauses_ == 0 && !to_fill_.empty()) work_.notify_one();
}

// In pieces of nearly equal size.
void Pager::read(Slot& slot) {
  const size_t total = slot.layer->file().record_bytes;
  const size_t size = round_up(ceil_div(total, ceil_div(total, spec_.piece_bytes)), kPageBytes);
  for (size_t offset = 0; offset < total; offset += size, ++slot.pieces_left) {
    queue_.push_back({&slot, {slot.expert, offset, std::min(size, total - offset)}});
    work_.notify_one();
  }
}

// It counts its own naps and not the clock, so that a process that was paused is not taken for stuck.
bool Pager::wait_for_an_expert(std::unique_lock<std::mutex>& lock) {
  const uint64_t experts = experts_read_;
  for (double stalled = 0; stalled < spec_.patience_seconds;) {
    const uint64_t pieces = pieces_read_;
    if (arrival_.wait_for(lock, kNap, [&] { return experts_read_ != experts; })) return true;
    stalled = pieces_read_ == pieces ? stalled + kNap.count() : 0;
  }
  return false;
}

void Pager::note(const std::string& problem) {
  if (problem_.empty()) problem_ = problem;
}

// Filling queues one expert at a time, so a miss never waits behind more than that.
bool Pager::find_work() {
  for (; queue_.empty() && !pauses_ && !to_fill_.empty(); to_fill_.pop_front())
    layers_[to_fill_.front().layer].fill(to_fill_.front().expert);
  return !queue_.empty();
}

void Pager::serve(uint8_t* buffer) {
  std::unique_lock lock(mutex);
  for (;;) {
    work_.wait(lock, [&] { return is_stopping_ || find_work(); });
    if (is_stopping_) return;
    const auto [slot, piece] = queue_.front();
    queue_.pop_front();
    LayerCache& layer = *slot->layer;
    ++reading_;
    lock.unlock();
    uint64_t checksum = 0;
    std::string error;
    try {
      checksum = read_piece(layer.file(), piece, slot->slices, buffer);
    } catch (const std::runtime_error& failure) {
      error = failure.what();
    }
    lock.lock();
    --reading_;
    ++pieces_read_;
    const bool is_last = slot->pieces_left == 1;
    experts_read_ += is_last;
    layer.finish_piece(*slot, piece.bytes, checksum, error);
    if (is_last || is_stopping_) arrival_.notify_all();
  }
}

}  // namespace moe::storage
