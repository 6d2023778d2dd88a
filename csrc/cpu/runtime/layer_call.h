// Gives one call of a layer the threads that suit its batch.
#pragma once

#include <atomic>
#include <chrono>

#include "common/batch.h"
#include "cpu/threads/pool.h"

namespace moe {

// While it lasts, a prompt has all of the group's threads, and a decoding batch those that the pool's trial says.
class LayerCall {
 public:
  // The threads that were chosen for the latest decoding batch, or 0 before the first. Any thread may read it.
  static inline std::atomic<int> decoding_threads{0};

  // The group must be the layer's own. While decoding, at least `idle_threads` of it are left out.
  LayerCall(Pool& pool, const ThreadGroup& thread_group, int64_t tokens, int idle_threads = 0) : pool_(pool) {
    if (tokens == 0 || tokens > kReproducibleTokens) return;
    Pool::Limit limit{.idle_threads = idle_threads};
    trial_ = pool.trial(thread_group, tokens);
    if (trial_) limit.eighths = trial_->chosen();
    decoding_threads.store(limit.working_threads(thread_group), std::memory_order_relaxed);
    if (trial_) {
      limit.eighths = trial_->begin_call(&thread_group);
      start_ = Moment::clock::now();
    }
    pool.set_limit(limit);
  }
  LayerCall(const LayerCall&) = delete;
  ~LayerCall() { pool_.set_limit({}); }

  // Records that the call has read that many bytes of weights. The time that it waited for a disk does not count.
  void note(int64_t bytes, int64_t nanoseconds_waited = 0) const {
    if (trial_ && bytes > 0)
      trial_->note(bytes, std::chrono::nanoseconds(Moment::clock::now() - start_).count() - nanoseconds_waited);
  }

 private:
  Pool& pool_;
  ThreadTrial* trial_ = nullptr;
  Moment start_;
};

}  // namespace moe
