// Most of the back end as one unit, since parsing their headers is most of the time that these files take to compile.
// Any source that is not named here is compiled on its own, as one must be whose private names clash with another's.
#include "cuda/kernels/layer_kernels.cu"
#include "cuda/runtime/c_api.cpp"
#include "cuda/runtime/forward.cpp"
#include "cuda/runtime/hand_off/doorbell.cpp"
#include "cuda/runtime/hand_off/outbox.cpp"
#include "cuda/runtime/hand_off/probe.cpp"
#include "cuda/runtime/layer.cpp"
#include "cuda/runtime/memory/pinned_memory.cpp"
#include "cuda/runtime/memory/resources.cpp"
#include "cuda/runtime/memory/sleep.cpp"
#include "cuda/runtime/streaming/ring.cpp"
#include "cuda/runtime/workspace.cpp"
