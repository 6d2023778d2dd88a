// The activation function of a layer.
#pragma once

#include <cstdint>

namespace moe {

// In the order of ACTIVATIONS in moe_plugin/core/activation.py.
enum class ActivationKind : int32_t { kSilu, kGelu, kGeluTanh, kSwigluOai, kSitu, kRelu2, kSwigluStep };

struct Activation {
  ActivationKind kind;
  float parameters[2];
};

}  // namespace moe
