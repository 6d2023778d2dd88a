#include "storage/expert_file.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <stdexcept>
#include <system_error>

#include "storage/checksum.h"

namespace moe::storage {

uint64_t read_piece(const ExpertFile& file, const Piece& piece, std::span<uint8_t* const> slices, uint8_t* buffer) {
  uint8_t* const target = file.move_count ? buffer : slices[0] + piece.offset;
  const off_t start = file.first_offset + piece.expert * file.record_bytes + piece.offset;
  for (size_t done = 0; done < piece.bytes;) {
    const ssize_t count = file.read(file.descriptor, target + done, piece.bytes - done, start + done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) {
      const std::string reason = std::generic_category().message(errno);
      throw std::runtime_error("cannot read " + std::string(file.path) + " (" + reason +
                               "). Check the drive. If it is sound, delete that file and restart the server.");
    }
    if (count == 0 || count % kPageBytes) throw std::runtime_error(discard(file, "has been cut short"));
    done += count;
  }
  for (const Move& move : std::span(file.moves, file.move_count)) {
    const size_t from = std::max(move.source, piece.offset);
    const size_t end = std::min(move.source + move.bytes, piece.offset + piece.bytes);
    if (from < end)
      std::copy_n(buffer + (from - piece.offset), end - from, slices[move.slice] + move.target + (from - move.source));
  }
  return checksum(target, piece.bytes, piece.offset);
}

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
