// Instructions in which a warp's lanes exchange registers: shfl and vote.
#include "../instruction_set.h"

namespace ptx {
namespace {

enum class Shuffle { kUp, kDown, kButterfly, kIndex };

// Returns the lane to read from, unless it is beyond the bound. `limits` has that bound, and above it the mask of the
// bits that number the warp's segments.
std::optional<int> source_of(Shuffle shuffle, int lane, int argument, int limits) {
  const int segment_bits = limits >> 8 & 31;
  const int first = lane & segment_bits;
  const int bound = first | (limits & 31 & ~segment_bits);
  int source = first | (argument & ~segment_bits);
  if (shuffle == Shuffle::kUp) source = lane - argument;
  if (shuffle == Shuffle::kDown) source = lane + argument;
  if (shuffle == Shuffle::kButterfly) source = lane ^ argument;
  const bool is_in_range = shuffle == Shuffle::kUp ? source >= bound : source <= bound;
  return is_in_range ? std::optional(source) : std::nullopt;
}

// shfl.sync result|is_in_range, value, argument, limits, lanes
template <Shuffle kShuffle>
Action decode_shuffle(const Statement& statement) {
  const std::vector<Register>& results = statement.operands[0].registers;
  const Register value = statement.operands[1].only();
  const Register argument = statement.operands[2].only();
  const Register limits = statement.operands[3].only();
  return [=](Warp& warp, Mask active) {
    uint32_t values[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = warp.get<uint32_t>(value, lane);
    for (const int lane : LanesIn(active)) {
      const auto source = source_of(kShuffle, lane, warp.get<int>(argument, lane) & 31, warp.get<int>(limits, lane));
      if (source && (active & bit_of(*source)) == 0) throw Fault("a shuffle reads a lane that takes no part");
      warp.set(results[0], lane, values[source.value_or(lane)]);
      if (results.size() == 2) warp.set(results[1], lane, source.has_value());
    }
  };
}

// vote.sync.ballot votes, predicate, lanes
Action decode_ballot(const Statement& statement) {
  return [&operands = statement.operands](Warp& warp, Mask active) {
    const Mask votes = warp.where(operands[1]) & active;
    for (const int lane : LanesIn(active)) warp.set(operands[0].only(), lane, votes);
  };
}

}  // namespace

void add_shuffles(InstructionSet& set) {
  set.add("shfl.sync.up.b32", decode_shuffle<Shuffle::kUp>);
  set.add("shfl.sync.down.b32", decode_shuffle<Shuffle::kDown>);
  set.add("shfl.sync.bfly.b32", decode_shuffle<Shuffle::kButterfly>);
  set.add("shfl.sync.idx.b32", decode_shuffle<Shuffle::kIndex>);
  set.add("vote.sync.ballot.b32", decode_ballot);
}

}  // namespace ptx
