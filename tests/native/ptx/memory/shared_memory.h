#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace ptx {

// A block's shared memory. It faults if two threads use a byte between the same barriers, unless both read it, and if
// any thread uses a word that an asynchronous copy is still filling.
class SharedMemory {
 public:
  enum class Use { kRead, kWrite, kStartCopy, kEndCopy };

  explicit SharedMemory(size_t bytes);

  // Records an aligned access, and returns its bytes.
  uint8_t* use(uint64_t address, size_t bytes, int thread, Use use);
  void pass_barrier() { ++barriers_; }

 private:
  static constexpr int16_t kSeveralThreads = -1;

  // The latest reads or the latest writes of a word.
  struct Touch {
    int barriers = -1;  // that the block had passed by then
    int16_t thread = 0;
    uint8_t bytes = 0;  // a bit for each
  };

  struct Word {
    Touch reads;
    Touch writes;
    bool is_being_copied = false;
  };

  bool clashes(const Touch& touch, int thread, uint8_t bytes) const;
  void record(Touch& touch, int thread, uint8_t bytes) const;

  std::vector<uint8_t> bytes_;
  std::vector<Word> words_;
  int barriers_ = 0;
};

}  // namespace ptx
