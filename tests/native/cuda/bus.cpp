// With -fsanitize=kernel-address, the compiler calls a function before every load and store, however it was written,
// and leaves those functions to us. A real sanitizer has its own, and then nothing is counted.
#include "bus.h"

#include <algorithm>
#include <cstring>

namespace {
thread_local BusTraffic* current __attribute__((tls_model("initial-exec")));
}

BusTraffic::BusTraffic(const std::vector<HostRange>& sorted_ranges) : ranges(sorted_ranges) { current = this; }
BusTraffic::~BusTraffic() { current = nullptr; }

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
namespace {

void note(const void* place, size_t bytes, bool is_write) {
  if (!current) return;
  const auto address = reinterpret_cast<uintptr_t>(place);
  const auto range = std::ranges::upper_bound(current->ranges, address, {}, &HostRange::end);
  if (range == current->ranges.end() || address < range->start) return;
  (is_write ? current->bytes_written : current->bytes_read) += bytes;
  for (uintptr_t word = address / 4; !is_write && word * 4 < address + bytes; ++word)
    current->shared_reads += !current->words_read.insert(word).second;
}

}  // namespace

#define HOOK extern "C" __attribute__((visibility("default")))
#define HOOKS_FOR(size)                                                                  \
  HOOK void __asan_load##size##_noabort(const void* place) { note(place, size, false); } \
  HOOK void __asan_store##size##_noabort(const void* place) { note(place, size, true); }

HOOKS_FOR(1)
HOOKS_FOR(2)
HOOKS_FOR(4)
HOOKS_FOR(8)
HOOKS_FOR(16)
HOOK void __asan_loadN_noabort(const void* place, size_t bytes) { note(place, bytes, false); }
HOOK void __asan_storeN_noabort(const void* place, size_t bytes) { note(place, bytes, true); }
HOOK void __asan_handle_no_return() {}
HOOK void __asan_before_dynamic_init(const char*) {}
HOOK void __asan_after_dynamic_init() {}

// See counted_copies.h.
HOOK void* counted_memmove(void* to, const void* from, size_t bytes) {
  note(from, bytes, false);
  note(to, bytes, true);
  return std::memmove(to, from, bytes);
}

HOOK void* counted_memset(void* to, int value, size_t bytes) {
  note(to, bytes, true);
  return std::memset(to, value, bytes);
}
#endif
