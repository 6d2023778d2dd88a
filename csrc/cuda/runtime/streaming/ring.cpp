#include "cuda/runtime/streaming/ring.h"

#include <algorithm>
#include <cstring>

namespace moe::gpu {
namespace {

struct Fill {
  uint8_t* to;
  const uint8_t* from;
  size_t bytes;
};

void run_fill(void* data) {
  const std::unique_ptr<Fill> fill(static_cast<Fill*>(data));
  std::memcpy(fill->to, fill->from, fill->bytes);
}

}  // namespace

Ring::Ring(size_t bytes) : part_bytes_(bytes / kParts), memory_(bytes) {}

void Ring::copy(uint8_t* to, const uint8_t* from, size_t bytes, cudaStream_t stream, const Pacer* pacer) {
  for (size_t done = 0; done < bytes; done += part_bytes_, next_ = (next_ + 1) % kParts) {
    const Part& part = parts_[next_];
    const Fill fill{memory_.on_host<uint8_t>() + next_ * part_bytes_, from + done, std::min(part_bytes_, bytes - done)};
    check(cudaStreamWaitEvent(fills_.get(), part.emptied.get(), 0), "ordering copies");
    if (pacer) pacer->hold(fills_.get());
    auto owned = std::make_unique<Fill>(fill);
    check(cudaLaunchHostFunc(fills_.get(), run_fill, owned.get()), "copying an expert");
    static_cast<void>(owned.release());
    check(cudaEventRecord(part.filled.get(), fills_.get()), "ordering copies");
    check(cudaStreamWaitEvent(stream, part.filled.get(), 0), "ordering copies");
    if (pacer) pacer->hold(stream);
    check(cudaMemcpyAsync(to + done, fill.to, fill.bytes, cudaMemcpyHostToDevice, stream), "copying an expert");
    check(cudaEventRecord(part.emptied.get(), stream), "ordering copies");
  }
}

}  // namespace moe::gpu
