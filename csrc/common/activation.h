// The activation function of a layer.
#pragma once

#include <cstdint>

namespace moe {

enum class ActivationKind : int32_t { kSilu, kGelu, kGeluTanh, kSwigluOai, kSitu, kRelu2, kSwigluStep };

// An activation with its parameters, in the order in which its function takes them.
struct Activation {
  ActivationKind kind;
  float parameters[2];
};

}  // namespace moe
