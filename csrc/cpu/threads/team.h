// Starts, wakes and parks the pool's workers, eight at a time.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

#include "cpu/threads/waiting.h"

namespace moe {

// A distance in bytes at which two values share neither a cache line nor the pair of lines that x86 fetches together.
inline constexpr int kNoSharingBytes = 128;

// Up to eight workers on neighbouring cores, which one word invites to a job, and shows to be working or asleep.
// Members are given as bits. Only `work` is called on the workers' threads.
class Team {
 public:
  static constexpr int kSize = 8;

  // `work` returns how long its member should stay awake for another job. The members that `keep_awake` names also
  // stay awake until `awake_until`.
  Team(std::function<Microseconds(int member)> work, const std::atomic<Moment>& awake_until)
      : work_(std::move(work)), awake_until_(awake_until) {}
  ~Team();

  // Starts the member's thread, if it has none.
  void spawn(int member);
  // Restricts a member to these CPUs. A refusal is ignored, since it costs only speed.
  void confine(int member, const std::vector<int>& cpus);

  void keep_awake(uint32_t members) {
    if (kept_awake_.load(std::memory_order_relaxed) != members) kept_awake_.store(members, std::memory_order_relaxed);
  }

  // Asks members to work on the current job.
  // Sleepers are woken by the caller, or all but one by each other, which spreads the system calls over the teams.
  void invite(uint32_t members, bool wake_all);
  // Takes the job back from members that have not started it, so an unscheduled worker never holds it up.
  void withdraw_invitations();
  bool working() const { return gate_.load() >> kWorking & kAll; }

 private:
  // The gate's fields, each with a bit for every member.
  static constexpr int kInvited = 0;
  static constexpr int kWorking = kSize;
  static constexpr int kAsleep = 2 * kSize;
  static constexpr uint32_t kAll = (1 << kSize) - 1;
  static constexpr uint32_t kDismissed = 1 << 3 * kSize;

  void serve(int member);
  void sleep(int member);
  void wake(uint32_t members, int count);

  alignas(kNoSharingBytes) std::atomic<uint32_t> gate_{0};
  alignas(kNoSharingBytes) const std::function<Microseconds(int)> work_;
  const std::atomic<Moment>& awake_until_;
  std::atomic<uint32_t> kept_awake_{0};
  std::thread threads_[kSize];
};

}  // namespace moe
