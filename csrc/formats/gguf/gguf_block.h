// What the GGUF codecs share. A packed block is as large as the stored one, and mostly keeps its fields.
#pragma once

#include "formats/codec.h"

namespace moe {

// A run of bytes that is kept as fields of one type.
template <class Type, int kRunBytes>
struct Run {
  using Field = Type;
  static constexpr int kBytes = kRunBytes;
};
template <int kBytes>
using U8s = Run<uint8_t, kBytes>;
template <int kBytes>
using U16s = Run<uint16_t, kBytes>;
template <int kBytes>
using U32s = Run<uint32_t, kBytes>;

// The base of a codec whose blocks have kBytes in the GGUF file.
template <int kBytes>
struct GgufBlock {
  static constexpr int kBlockSteps = kBytes > 36 ? 8 : 1;  // only blocks of 256 columns are so large
  static int block_bytes(int, Dtype) { return kBytes; }
  static MOE_INLINE const uint8_t* stored(const SourceBlock& source) { return source.data + source.index * kBytes; }
};

// Copies consecutive runs of a stored block to the same offsets of the packed one.
template <class... Runs>
MOE_INLINE void copy_runs(const uint8_t* from, BlockWriter out) {
  int offset = 0;
  ((out.copy<typename Runs::Field>(offset, from + offset, Runs::kBytes), offset += Runs::kBytes), ...);
}

// A block whose bytes all stay at their offsets.
template <class... Runs>
struct UnchangedBlock : GgufBlock<(Runs::kBytes + ...)> {
  static MOE_INLINE void pack(const SourceBlock& source, BlockWriter out) {
    copy_runs<Runs...>(UnchangedBlock::stored(source), out);
  }
};

// Returns a quad of a step whose columns 0-15 are in the low nibbles of 16 bytes, and 16-31 in the high ones, as GGUF
// keeps them.
MOE_INLINE U32 nibble_planes(Block codes, int quad) { return nibbles(codes.u32(4 * (quad % 4)), quad / 4); }

// Returns `count` bits from bit `first` of each of four stored bytes.
MOE_INLINE uint32_t stored_bits(const uint8_t* bytes, int first, int count) {
  return load<uint32_t>(bytes) >> first & 0x01010101u * ((1 << count) - 1);
}

// Returns a quad of stored 2-bit codes. In 64 bytes, four steps share each run of 32, two bits to a step.
MOE_INLINE uint32_t stored_two_bits(const uint8_t* from, int step, int quad) {
  return stored_bits(from + step / 4 * 32 + 4 * quad, step % 4 * 2, 2);
}

// Shifts each lane so that bit `from` becomes bit `to`.
MOE_INLINE U32 move_bits(U32 word, int from, int to) { return from < to ? word << (to - from) : word >> (from - to); }

// Returns `count` bits from bit `first` of every byte, moved to bit `to`. One shift is enough where both are known
// while compiling.
MOE_INLINE U32 bits_of_bytes(U32 word, int first, int count, int to = 0) {
  const uint32_t mask = 0x01010101u * ((1 << count) - 1);
#ifndef MOE_DEVICE_CODE
  if (__builtin_constant_p(first)) return move_bits(word, first, to) & mask << to;
#endif
  return (word >> first & mask) << to;
}

}  // namespace moe
