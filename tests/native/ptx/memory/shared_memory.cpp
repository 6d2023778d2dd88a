#include "shared_memory.h"

#include <span>

#include "../disorder.h"
#include "../program.h"

namespace ptx {

SharedMemory::SharedMemory(size_t bytes) : bytes_(bytes), words_((bytes + 3) / 4) { spoil(bytes_.data(), bytes); }

uint8_t* SharedMemory::use(uint64_t address, size_t bytes, int thread, Use use) {
  const int64_t offset = address - kSharedStart;
  if (offset < 0 || offset + bytes > bytes_.size()) {
    throw Fault("out of bounds: offset " + std::to_string(offset) + " of " + std::to_string(bytes_.size()) +
                " bytes of shared memory");
  }
  const uint8_t used_bytes = ((1 << std::min<size_t>(bytes, 4)) - 1) << offset % 4;
  const bool writes = use != Use::kRead;
  for (Word& word : std::span(words_).subspan(offset / 4, (bytes + 3) / 4)) {
    if (word.is_being_copied && use != Use::kEndCopy) {
      throw Fault("race: a copy to this shared memory has not been waited for");
    }
    if (clashes(word.writes, thread, used_bytes) || (writes && clashes(word.reads, thread, used_bytes))) {
      throw Fault("race: another thread has used this shared memory since the last barrier");
    }
    word.is_being_copied = use == Use::kStartCopy;
    record(writes ? word.writes : word.reads, thread, used_bytes);
  }
  return &bytes_[offset];
}

bool SharedMemory::clashes(const Touch& touch, int thread, uint8_t bytes) const {
  return touch.barriers == barriers_ && touch.thread != thread && (touch.bytes & bytes) != 0;
}

void SharedMemory::record(Touch& touch, int thread, uint8_t bytes) const {
  if (touch.barriers != barriers_) touch = {barriers_, int16_t(thread), 0};
  if (touch.thread != thread) touch.thread = kSeveralThreads;
  touch.bytes |= bytes;
}

}  // namespace ptx
