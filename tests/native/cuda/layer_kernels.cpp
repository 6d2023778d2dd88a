// Under this name, cpp_extension takes it for C++.
#include "cuda/kernels/layer_kernels.cu"
