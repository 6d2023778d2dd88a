// Most of the back end as one unit, since parsing their headers is most of the time that these files take to compile.
// Any source that is not named here is compiled on its own, as one must be whose private names clash with another's.
#include "cuda/kernels/layer_kernels.cu"
#include "cuda/runtime/c_api.cpp"
#include "cuda/runtime/doorbell.cpp"
#include "cuda/runtime/forward.cpp"
#include "cuda/runtime/layer.cpp"
#include "cuda/runtime/outbox.cpp"
#include "cuda/runtime/pinned_memory.cpp"
#include "cuda/runtime/probe.cpp"
#include "cuda/runtime/resources.cpp"
#include "cuda/runtime/ring.cpp"
#include "cuda/runtime/sleep.cpp"
#include "cuda/runtime/workspace.cpp"
