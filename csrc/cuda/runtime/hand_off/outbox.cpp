#include "cuda/runtime/hand_off/outbox.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <stdexcept>
#include <utility>

namespace moe::gpu {

// An anonymous file in memory. Its descriptor is negative if the system refuses.
class Outbox::File {
 public:
  explicit File(size_t bytes) : descriptor(memfd_create("moe-outbox", MFD_CLOEXEC)) {
    if (descriptor >= 0 && ftruncate(descriptor, bytes) != 0) close(std::exchange(descriptor, -1));
  }
  ~File() {
    if (descriptor >= 0) close(descriptor);
  }

  int descriptor;
};

Outbox::Outbox(size_t bytes) : Outbox(bytes, File(bytes)) {}

Outbox::Outbox(size_t bytes, const File& file)
    : bytes_(bytes),
      pinned_(bytes, file.descriptor),
      is_shared_(file.descriptor >= 0 && !pinned_.is_the_drivers()),
      for_cpu_(map_pages(bytes, is_shared_ ? file.descriptor : -1)) {
  if (!for_cpu_) throw std::runtime_error("the system refused memory; free some, or raise the limit (ulimit -v)");
  madvise(for_cpu_.get(), bytes, MADV_DONTFORK);  // or a child would keep the pages alive
}

void Outbox::publish(size_t bytes) const {
  if (!is_shared_ && !holds_nan_) std::memcpy(pinned_.on_host<void>(), for_cpu_.get(), bytes);
}

void Outbox::fill_with_nan() {
  holds_nan_ = true;
  // Once this returns, no core can write to the old pages through that address.
  if (is_shared_)
    mmap(for_cpu_.get(), bytes_, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1,
         0);
  std::memset(pinned_.on_host<void>(), 0xff, bytes_);
}

}  // namespace moe::gpu
