// The counts of routes that every GPU's layer gives.
#pragma once

#include <cstdint>

namespace moe {

// A layer's routes since it was built: those to the GPU's own experts, the inactive ones, and the streamed ones.
struct RouteTotals {
  int64_t resident, inactive, streamed;
};

}  // namespace moe
