#include "storage/expert_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <stdexcept>
#include <system_error>

#include "storage/checksum.h"

namespace moe::storage {
namespace {

std::runtime_error unreadable(const ExpertFile& file, const std::string& reason) {
  return std::runtime_error("cannot read " + std::string(file.path) + " (" + reason +
                            "). Check the drive. If it is sound, delete that file and restart the server.");
}

// The error for reads that keep ending before the offset `end`. Only the file's size shows that it is at fault.
std::runtime_error ends_early(const ExpertFile& file, off_t end) {
  struct stat status;
  if (fstat(file.descriptor, &status) == 0 && status.st_size < end)
    return std::runtime_error(discard(file, "has been cut short"));
  return unreadable(file, "reads end early");
}

}  // namespace

uint64_t read_piece(const ExpertFile& file, const Piece& piece, std::span<uint8_t* const> slices, uint8_t* buffer) {
  uint8_t* const target = file.move_count ? buffer : slices[0] + piece.offset;
  const off_t start = file.first_offset + piece.expert * file.record_bytes + piece.offset;
  int fruitless_reads = 0;
  for (size_t done = 0; done < piece.bytes;) {
    const ssize_t count = file.read(file.descriptor, target + done, piece.bytes - done, start + done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw unreadable(file, std::generic_category().message(errno));
    const size_t whole_pages = count - count % kPageBytes;
    if (!whole_pages && ++fruitless_reads == kReadAttempts) throw ends_early(file, start + piece.bytes);
    done += whole_pages;
  }
  for (const Move& move : std::span(file.moves, file.move_count)) {
    const size_t from = std::max(move.source, piece.offset);
    const size_t end = std::min(move.source + move.bytes, piece.offset + piece.bytes);
    if (from < end)
      std::copy_n(buffer + (from - piece.offset), end - from, slices[move.slice] + move.target + (from - move.source));
  }
  return checksum(target, piece.bytes, piece.offset);
}

void forget_cached_pages(const ExpertFile& file) { posix_fadvise(file.descriptor, 0, 0, POSIX_FADV_DONTNEED); }

std::string discard(const ExpertFile& file, const std::string& problem) {
  struct stat opened, named;
  // By now another server may have put a sound file in its place.
  const bool is_there = fstat(file.descriptor, &opened) == 0 && stat(file.path, &named) == 0 &&
                        opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
  const bool is_gone = !is_there || unlink(file.path) == 0 || errno == ENOENT;
  return std::string(file.path) + " " + problem + (is_gone ? ". It has been removed" : ". Delete it") +
         ", and the next start of the server packs that layer again.";
}

}  // namespace moe::storage
