// Divides a packed matrix's rows into tasks for the threads.
#pragma once

#include <algorithm>
#include <vector>

#include "common/packed_matrix.h"
#include "cpu/threads/topology.h"

namespace moe {

inline constexpr int kStripRows = 64;  // four tiles: the most output rows of a task
inline constexpr int kMaxGroup = 96;   // the most inputs of a task, which should stay in L2

// How finely a matrix's rows are cut into tasks: whole strips, their halves, or single tiles.
enum Cut { kWhole, kHalves, kTiles };

// Consecutive rows of one slice of a matrix. It fits any matrix that has as many rows, and as many slices.
struct Strip {
  int slice;
  int first_row, rows;

  int stride() const { return round_up(rows, kTileRows); }
};

// Returns strips of up to `strip_rows` for each share of a group, in proportion to the share's threads. Slices are
// divided as the cores are, so a share's rows lie on its own node, or nearly all do.
inline std::vector<std::vector<Strip>> strips_by_share(const PackedMatrix& matrix, const ThreadGroup& thread_group,
                                                       int strip_rows) {
  const int64_t steps = ceil_div(matrix.layout.rows, kStepColumns);
  const auto rows_before = [&](int thread) -> int {
    return (steps * thread + thread_group.threads / 2) / thread_group.threads * kStepColumns;
  };
  std::vector<std::vector<Strip>> by_share;
  for (const Share& share : thread_group.shares) {
    std::vector<Strip>& strips = by_share.emplace_back();
    strips.reserve(ceil_div(matrix.layout.rows, strip_rows));
    for (int slice = 0; slice < int(matrix.slices.size()); ++slice) {
      const PackedRows& part = matrix.slices[slice].part;
      const int end = std::min(rows_before(share.first_thread + share.threads), part.first_row + part.rows);
      for (int row = std::max(rows_before(share.first_thread), part.first_row); row < end; row += strip_rows)
        strips.push_back({slice, row, std::min(strip_rows, end - row)});
    }
  }
  return by_share;
}

}  // namespace moe
