// Which CPUs a thread of ours may run on. A new thread inherits its creator's, and an OpenMP binding leaves that only
// one.
#pragma once

#include <dirent.h>
#include <pthread.h>

#include <cstdlib>
#include <span>
#include <thread>

namespace moe {

// A set of CPUs, with room for more than Linux supports.
class CpuSet {
 public:
  CpuSet() = default;
  explicit CpuSet(std::span<const int> cpus) {
    for (const int cpu : cpus) CPU_SET_S(cpu, sizeof sets_, sets_);
  }

  // Returns the CPUs that any thread of this process may run on. It looks no further once it has found all of `enough`.
  static CpuSet of_process(const CpuSet* enough = nullptr) {
    CpuSet allowed;
    const auto is_enough = [&] { return enough && (allowed & *enough).count() == enough->count(); };
    allowed.add_those_of(0);
    DIR* threads = is_enough() ? nullptr : opendir("/proc/self/task");
    if (!threads) return allowed;
    for (const dirent* entry; !is_enough() && (entry = readdir(threads));)
      allowed.add_those_of(std::atoi(entry->d_name));
    closedir(threads);
    return allowed;
  }

  int count() const { return CPU_COUNT_S(sizeof sets_, sets_); }

  CpuSet operator&(const CpuSet& other) const {
    CpuSet both;
    CPU_AND_S(sizeof sets_, both.sets_, sets_, other.sets_);
    return both;
  }

  // Restricts a thread to this set. A refusal is ignored, since it costs only speed.
  void confine(std::thread& thread) const { pthread_setaffinity_np(thread.native_handle(), sizeof sets_, sets_); }

 private:
  void add_those_of(pid_t thread) {
    CpuSet other;
    if (sched_getaffinity(thread, sizeof sets_, other.sets_) == 0) CPU_OR_S(sizeof sets_, sets_, sets_, other.sets_);
  }

  cpu_set_t sets_[16]{};
};

}  // namespace moe
