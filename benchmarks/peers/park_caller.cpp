// kt-kernel's calling thread spins while its workers compute, which takes a core from them unless one is spare.
// Loaded before it, this replaces two functions of libstdc++, so that the caller sleeps through the job and idle
// workers give way. No kernel is affected.
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <ctime>
#include <string_view>

namespace {

constexpr std::clock_t kMillisecond = CLOCKS_PER_SEC / 1000;

thread_local bool parks_next = false;
thread_local int ends_missed = 0;
// The thread that leads a job reads the clock only between jobs. Its second reading is sure to be after this one.
std::atomic<int> readings_awaited{0};

bool thread_name_has(std::string_view part) {
  char name[16] = {};
  pthread_getname_np(pthread_self(), name, sizeof name);
  return std::string_view(name).find(part) != std::string_view::npos;
}

}  // namespace

// Returns how many of the last jobs in a row were timed too long, since their end was missed.
extern "C" int park_during_next_job() {
  parks_next = true;
  return ends_missed;
}

// This is how the caller starts a job.
void std::condition_variable::notify_one() noexcept {
  const bool parks = parks_next;
  parks_next = false;
  if (parks) readings_awaited = 2;
  pthread_cond_signal(native_handle());
  // Now and then the end of a job is missed. The process then stops using time.
  for (std::clock_t used = 0; parks && readings_awaited > 0 && std::clock() - used > kMillisecond;) {
    used = std::clock();
    const timespec patience{0, 20'000'000};
    if (const int left = readings_awaited) syscall(SYS_futex, &readings_awaited, FUTEX_WAIT, left, &patience);
  }
  if (parks) ends_missed = readings_awaited > 0 ? ends_missed + 1 : 0;
}

std::chrono::system_clock::time_point std::chrono::system_clock::now() noexcept {
  // A thread may read the clock before it has been given its name.
  thread_local bool leads = false, works = false;
  if (!works) {
    leads = thread_name_has("_m_");
    works = leads || thread_name_has("_t_");
  }
  if (leads && readings_awaited > 0 && --readings_awaited == 0) syscall(SYS_futex, &readings_awaited, FUTEX_WAKE, 1);
  if (works) sched_yield();
  timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  return time_point(seconds(time.tv_sec) + nanoseconds(time.tv_nsec));
}
