// The runtime as one translation unit, which compiles several times faster than its parts.
#include "vulkan/device/instance.h"  // first, so that a lack of Vulkan's headers is the first error
// The parts:
#include "vulkan/device/device.cpp"
#include "vulkan/device/instance.cpp"
#include "vulkan/device/resources.cpp"
#include "vulkan/runtime/c_api.cpp"
#include "vulkan/runtime/forward.cpp"
#include "vulkan/runtime/layer.cpp"
#include "vulkan/runtime/pass.cpp"
#include "vulkan/runtime/workspace.cpp"
