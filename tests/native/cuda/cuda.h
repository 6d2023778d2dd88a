// Stands in for the driver's header: the types of contexts and of stream memory operations.
#pragma once

#include <cuda_runtime_api.h>

enum CUresult { CUDA_SUCCESS = 0, CUDA_ERROR_INVALID_VALUE = 1, CUDA_ERROR_NOT_SUPPORTED = 801 };
enum { CU_STREAM_WRITE_VALUE_DEFAULT = 0, CU_STREAM_WAIT_VALUE_EQ = 1 };

using CUcontext = struct EmulatedContext*;
using CUstream = cudaStream_t;
using CUdeviceptr = uintptr_t;
using cuuint32_t = uint32_t;
