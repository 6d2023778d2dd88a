// What both kernels for many tokens share. A block takes a group of routes to one expert, and each warp a strip.
#pragma once

#include "cuda/kernels/product/strip.h"

namespace moe::gpu {

inline constexpr int kProductInputs = 8;
inline constexpr int kProducts = kGroupRoutes / kProductInputs;

// A lane's sums for 32 routes: its four rows times its two inputs of each product.
using LaneTotals = F32[kProducts][2];

// A thread block's place in a launch: its group of routes and its strips.
template <int kWarps>
class GroupBlock {
 public:
  // The block's sums, in shared memory. The extra vector in each row keeps rows on different banks.
  using SharedTotals = F32[kGroupRoutes][kWarps * kStripVectors + 1];

  static dim3 grid(const Product& product) {
    return dim3(ceil_div(product.strips * product.projection_count(), kWarps), product.most_groups());
  }

  // Returns whether this block has no group. The grid is sized for the most groups that the routes could make.
  static MOE_DEVICE bool is_spare(const Product& product) { return int(blockIdx.y) >= product.sorted.totals[0]; }

  // Blocks start in the order of their numbers. Siblings vary fastest, so that one read of a strip serves them all.
  explicit MOE_DEVICE GroupBlock(const Product& product) : product_(product) {
    const Group& near = product.sorted.groups[blockIdx.y];
    const int block_strips = kWarps / product.projection_count();
    const int number = (blockIdx.y - near.first_sibling) * ceil_div(product.strips, block_strips) + blockIdx.x;
    group_ = &product.sorted.groups[near.first_sibling + number % near.siblings];
    first_strip_ = product.first_strip + number / near.siblings * block_strips;
  }

  MOE_DEVICE int count() const { return group_->count; }
  // Returns the route of one of the group's members. Beyond the last, it is the last again.
  MOE_DEVICE int route(int member) const { return product_.sorted.routes[group_->first + min(member, count() - 1)]; }

  // Returns a cursor at the start of this thread's rows.
  template <class Cursor>
  MOE_DEVICE Cursor cursor() const {
    const int warp = threadIdx.x / kWarp;
    const int projections = product_.projection_count();
    const int strip = first_strip_ + min(warp / projections, strips() - 1);
    return Cursor(product_.projections[warp % projections], expert(), strip, threadIdx.x % kWarp / 4, 0, 1);
  }

  // Writes a lane's scaled sums to shared memory.
  template <class Cursor>
  static MOE_DEVICE void share(const LaneTotals& totals, const Cursor& cursor, SharedTotals& shared) {
    const int lane = threadIdx.x % kWarp;
    const int vector = threadIdx.x / kWarp * kStripVectors + lane / 4;
    MOE_UNROLL
    for (int index = 0; index < 2 * kProducts; ++index) {
      shared[index / 2 * kProductInputs + lane % 4 * 2 + index % 2][vector] =
          cursor.scaled(totals[index / 2][index % 2]);
    }
  }

  // Calls `finish_strip` for the rows of `shared`, which belong to the first `count` of `routes`. The whole block must
  // call it, after a barrier.
  MOE_DEVICE void finish(const SharedTotals& shared, const WeightedRoute* routes, int count) const {
    constexpr int kAtOnce = kWarp / kStripVectors;
    const int warp = threadIdx.x / kWarp;
    const int lane = threadIdx.x % kWarp;
    const int projections = product_.projection_count();
    const int strip = warp / projections;
    const uint8_t* group_expert = expert();
    if (strip >= strips()) return;
    for (int first = warp % projections * kAtOnce; first < count; first += projections * kAtOnce) {
      const int wanted = first + lane / kStripVectors;
      const int member = min(wanted, count - 1);
      const F32* sums = &shared[member][strip * projections * kStripVectors + lane % kStripVectors];
      finish_strip(product_, group_expert, routes[member], first_strip_ + strip, sums[0],
                   sums[(projections - 1) * kStripVectors], wanted == member);
    }
  }

 private:
  MOE_DEVICE const uint8_t* expert() const { return product_.bank + group_->slot * product_.expert_bytes; }
  MOE_DEVICE int strips() const {
    return min(kWarps / product_.projection_count(), product_.first_strip + product_.strips - first_strip_);
  }

  const Product& product_;
  const Group* group_;
  int first_strip_;
};

}  // namespace moe::gpu
