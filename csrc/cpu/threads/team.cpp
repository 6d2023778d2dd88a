#include "cpu/threads/team.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <stdexcept>
#include <string>
#include <system_error>

#include "common/affinity.h"

namespace moe {

Team::~Team() {
  gate_ |= kDismissed;
  wake(kAll, kSize);
  for (std::thread& thread : threads_) {
    if (thread.joinable()) thread.join();
  }
}

void Team::spawn(int member) {
  if (threads_[member].joinable()) return;
  try {
    threads_[member] = std::thread(&Team::serve, this, member);
  } catch (const std::system_error& error) {
    throw std::runtime_error(std::string("could not start a thread (") + error.what() +
                             "); ask for fewer threads, or raise the limit on processes");
  }
  pthread_setname_np(threads_[member].native_handle(), "moe-plugin");
}

void Team::confine(int member, const std::vector<int>& cpus) {
  if (cpus.empty()) return;
  // The process's mask may have been narrowed since its cores were counted, and Linux lets a thread widen it again.
  const CpuSet wanted(cpus);
  const CpuSet allowed = CpuSet::of_process(&wanted);
  const CpuSet both = allowed & wanted;
  (both.count() ? both : allowed).confine(threads_[member]);
}

void Team::invite(uint32_t members, bool wake_all) {
  wake(gate_.fetch_or(members << kInvited) >> kAsleep & members, wake_all ? kSize : 1);
}

void Team::withdraw_invitations() {
  if (gate_.load() >> kInvited & kAll) gate_ &= ~(kAll << kInvited);
}

void Team::wake(uint32_t members, int count) {
  if (members) syscall(SYS_futex, &gate_, FUTEX_WAKE_BITSET_PRIVATE, count, nullptr, nullptr, members);
}

void Team::sleep(int member) {
  const uint32_t bit = 1 << member;
  uint32_t gate = gate_ |= bit << kAsleep;
  // Once woken it stays up, even if the job is over: the next phase is about to begin.
  while (!(gate & (bit << kInvited | kDismissed)) &&
         syscall(SYS_futex, &gate_, FUTEX_WAIT_BITSET_PRIVATE, gate, nullptr, nullptr, bit) != 0) {
    gate = gate_;
  }
  gate = gate_ &= ~(bit << kAsleep);
  wake(gate >> kAsleep & gate >> kInvited & kAll, kSize);
}

void Team::serve(int member) {
  const uint32_t invited = 1 << member << kInvited;
  const uint32_t working = 1 << member << kWorking;
  const auto called = [&] { return gate_ & (invited | kDismissed); };
  const auto is_kept_awake = [&] {
    return kept_awake_.load(std::memory_order_relaxed) >> member & 1 &&
           Moment::clock::now() < awake_until_.load(std::memory_order_relaxed);
  };
  for (Microseconds awake = kSpinTime; !(gate_ & kDismissed);) {
    bool is_called = wait_until(called, kSpinTime, awake);
    while (!is_called && is_kept_awake()) is_called = wait_until(called, Microseconds{0}, kSpinTime);
    if (!is_called) sleep(member);
    uint32_t gate = gate_;
    while (gate & invited && !gate_.compare_exchange_weak(gate, gate ^ invited ^ working)) {
    }
    if (gate & invited) {
      awake = work_(member);
      gate_ &= ~working;
    }
  }
}

}  // namespace moe
