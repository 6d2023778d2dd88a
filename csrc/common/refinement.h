// Where `fast` gives a group of inputs a second term. One massive value rounds its neighbours to a few levels or to
// zero, and the weights may well ignore that one. The choice depends on the group alone, so on nothing else in the
// batch.
#pragma once

namespace moe {

// Codes are summed by magnitude, each up to this, so that a second or third massive value hides nothing.
inline constexpr int kMostCounted = 32;

// The others then average about three levels, so a tenth of each is lost.
constexpr bool needs_refining(int counted, int columns) { return counted < kMostCounted + 3 * columns; }

}  // namespace moe
