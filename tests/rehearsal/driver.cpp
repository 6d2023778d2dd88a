// Stands in for libcuda.so.1, with the functions that the engines' libraries link to. Each reports CUDA_ERROR_NO_DEVICE.
#define ABSENT(name) \
  extern "C" int name() { return 100; }

extern "C" int cuDriverGetVersion(int* version) {
  *version = 13000;
  return 0;
}

ABSENT(cuCtxGetCurrent)
ABSENT(cuCtxSetCurrent)
ABSENT(cuDeviceGetAttribute)
ABSENT(cuDevicePrimaryCtxRetain)
ABSENT(cuGetErrorString)
ABSENT(cuGetProcAddress_v2)
ABSENT(cuMemAddressFree)
ABSENT(cuMemAddressReserve)
ABSENT(cuMemCreate)
ABSENT(cuMemGetAllocationGranularity)
ABSENT(cuMemMap)
ABSENT(cuMemRelease)
ABSENT(cuMemSetAccess)
ABSENT(cuMemUnmap)
ABSENT(cuPointerGetAttribute)
ABSENT(cuTensorMapEncodeTiled)
