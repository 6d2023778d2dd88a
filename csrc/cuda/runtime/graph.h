// A CUDA graph that the runtime captures itself.
#pragma once

#include <exception>

#include "cuda/runtime/memory/resources.h"

namespace moe::gpu {

// A graph of the back end's own work, for its checks. It involves neither torch's allocator nor any other thread, so it
// can be made while an engine is loading a model.
class Graph {
 public:
  // Captures what `enqueue` gives the stream.
  template <class Enqueue>
  Graph(cudaStream_t stream, const Enqueue& enqueue) {
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "capturing a graph");
    std::exception_ptr error;
    try {
      enqueue();
    } catch (...) {
      error = std::current_exception();
    }
    cudaGraph_t captured = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream, &captured);
    const Owned<cudaGraph_t, cudaGraphDestroy> graph(succeeded(status) ? captured : nullptr);
    if (error) std::rethrow_exception(error);
    check(status, "capturing a graph");
    cudaGraphExec_t executable;
    check(cudaGraphInstantiateWithFlags(&executable, graph.get(), 0), "preparing a graph");
    executable_.reset(executable);
  }

  cudaError_t launch(cudaStream_t stream) const { return cudaGraphLaunch(executable_.get(), stream); }

 private:
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
};

}  // namespace moe::gpu
