// cp.async, from global to shared memory. A copy lands as late as it may, which is when its thread waits for it.
#include "../instruction_set.h"
#include "../memory/global_memory.h"

namespace ptx {
namespace {

// cp.async [to], [from], bytes, and optionally how many of those come from the source.
Action decode_copy(const Statement& statement) {
  allow_only(statement, {"async", "ca", "cg", "shared", "global", "L2::128B"});
  return [&operands = statement.operands](Warp& warp, Mask active) {
    for (const int lane : LanesIn(active)) {
      Thread& thread = warp.threads[lane];
      AsyncCopy copy{.to = warp.address(operands[0], lane),
                     .bytes = warp.get<uint32_t>(operands[2].only(), lane),
                     .source_bytes = warp.get<uint32_t>(operands.back().only(), lane),
                     .group = thread.committed_groups};
      if (copy.source_bytes > 0) {
        const uint64_t from = warp.address(operands[1], lane);
        require_aligned(from, copy.bytes);
        copy.from = global_memory.find(from, copy.source_bytes);
      }
      warp.use_shared(copy.to, copy.bytes, lane, SharedMemory::Use::kStartCopy);
      thread.copies.push_back(copy);
    }
  };
}

void commit_group(Warp& warp, Mask active) {
  for (const int lane : LanesIn(active)) ++warp.threads[lane].committed_groups;
}

// Lands a lane's committed copies, but for those of its latest groups.
void land_copies(Warp& warp, int lane, int latest_groups) {
  Thread& thread = warp.threads[lane];
  const auto is_due = [&](const AsyncCopy& copy) { return copy.group < thread.committed_groups - latest_groups; };
  for (const AsyncCopy& copy : thread.copies) {
    if (!is_due(copy)) continue;
    uint8_t* to = warp.use_shared(copy.to, copy.bytes, lane, SharedMemory::Use::kEndCopy);
    std::fill_n(to, copy.bytes, 0);
    std::copy_n(copy.from, copy.source_bytes, to);
  }
  std::erase_if(thread.copies, is_due);
}

Action decode_wait_group(const Statement& statement) {
  return [latest_groups = statement.operands[0].only()](Warp& warp, Mask active) {
    for (const int lane : LanesIn(active)) land_copies(warp, lane, warp.get<int>(latest_groups, lane));
  };
}

void wait_for_all(Warp& warp, Mask active) {
  commit_group(warp, active);
  for (const int lane : LanesIn(active)) land_copies(warp, lane, 0);
}

}  // namespace

void add_async_copies(InstructionSet& set) {
  set.add("cp", decode_copy);
  set.add("cp.async.commit_group", [](const Statement&) { return commit_group; });
  set.add("cp.async.wait_group", decode_wait_group);
  set.add("cp.async.wait_all", [](const Statement&) { return wait_for_all; });
}

}  // namespace ptx
