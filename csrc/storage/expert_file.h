// One layer's file in a store. moe_plugin/storage/store/layer_file.py writes and opens it.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <span>
#include <string>

namespace moe::storage {

// How often bytes are read before they count as wrong or missing.
inline constexpr int kReadAttempts = 3;

// A run of a stored expert's bytes, and where it belongs in a slice.
struct Move {
  size_t source, target, bytes;
  int32_t slice;
};

// A part of an expert that one thread reads.
struct Piece {
  int expert;
  size_t offset, bytes;
};

// An open layer's file, with all that is needed to read and check its experts.
struct ExpertFile {
  int32_t descriptor;
  const char* path;
  ssize_t (*read)(int, void*, size_t, off_t);  // pread
  size_t first_offset, record_bytes;           // whole pages, as direct I/O needs
  int32_t experts;
  const uint64_t* checksums;
  const Move* moves;  // none if there is one slice, which is then the very bytes of the record
  int32_t move_count;
};

// Reads a piece into the slices of a slot, and returns its part of the checksum. With several slices it goes by way of
// `buffer`. It throws if it cannot.
uint64_t read_piece(const ExpertFile& file, const Piece& piece, std::span<uint8_t* const> slices, uint8_t* buffer);

// Makes the next read come from the drive, where the file system has no direct I/O.
void forget_cached_pages(const ExpertFile& file);

// Removes a damaged file, so that the next start packs it again. Returns what to tell the user.
std::string discard(const ExpertFile& file, const std::string& problem);

}  // namespace moe::storage
