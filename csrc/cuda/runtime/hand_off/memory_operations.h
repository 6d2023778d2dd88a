// A stream's waits for flags in mapped host memory, and its writes to them.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/runtime/memory/resources.h"

namespace moe::gpu {

// Returns an operation that holds the stream until the flag is 1.
inline CUstreamBatchMemOpParams wait_until_set(CUdeviceptr flag) {
  CUstreamBatchMemOpParams operation{};
  operation.waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
  operation.waitValue.address = flag;
  operation.waitValue.value = 1;
  operation.waitValue.flags = CU_STREAM_WAIT_VALUE_EQ;
  return operation;
}

// Returns an operation that writes the flag. The default write comes after a system-wide fence, so the host sees the
// stream's earlier writes first.
inline CUstreamBatchMemOpParams write_flag(CUdeviceptr flag, uint32_t value) {
  CUstreamBatchMemOpParams operation{};
  operation.writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
  operation.writeValue.address = flag;
  operation.writeValue.value = value;
  operation.writeValue.flags = CU_STREAM_WRITE_VALUE_DEFAULT;
  return operation;
}

// Enqueues batches of such operations, each as one node of a graph.
class MemoryOperations {
 public:
  using List = std::vector<CUstreamBatchMemOpParams>;

  CUresult try_enqueue(cudaStream_t stream, List operations) const {
    return function_ ? function_(stream, operations.size(), operations.data(), 0) : CUDA_ERROR_NOT_SUPPORTED;
  }

  void enqueue(cudaStream_t stream, const List& operations) const {
    const CUresult status = try_enqueue(stream, operations);
    if (status == CUDA_SUCCESS) return;
    throw std::runtime_error(
        "a stream memory operation failed with CUDA error " + std::to_string(status) +
        ". Try --moe-hand-off host-functions, and check this GPU with `moe-plugin selftest --device cuda`.");
  }

 private:
  using Function = CUresult (*)(CUstream, unsigned count, CUstreamBatchMemOpParams*, unsigned flags);

  const Function function_ = reinterpret_cast<Function>(driver_function("cuStreamBatchMemOp"));
};

}  // namespace moe::gpu
