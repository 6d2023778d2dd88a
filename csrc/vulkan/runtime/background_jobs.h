// A queue of jobs that run on other threads, for uploads.
#pragma once

#include <functional>
#include <future>
#include <mutex>
#include <utility>

namespace moe::vulkan {

// Runs functions in the background, in order, so that an abandoned copy cannot land on a later one. After a failure the
// rest are dropped, until `throw_if_failed` has thrown it.
class BackgroundJobs {
 public:
  void start(std::function<void()> job) {
    const std::lock_guard lock(mutex_);
    last_ = std::async(std::launch::async, [job, earlier = last_]() mutable {
      if (earlier.valid()) std::exchange(earlier, {}).get();
      job();
    });
  }

  void throw_if_failed() {
    const std::lock_guard lock(mutex_);
    if (last_.valid() && last_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
      std::exchange(last_, {}).get();
  }

  void wait() {
    std::unique_lock lock(mutex_);
    const std::shared_future<void> last = last_;
    lock.unlock();
    if (last.valid()) last.wait();
  }

 private:
  std::mutex mutex_;
  std::shared_future<void> last_;
};

}  // namespace moe::vulkan
