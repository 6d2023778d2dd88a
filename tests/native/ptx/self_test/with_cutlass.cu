// Products by NVIDIA's CuTe and CUTLASS, which are right on real cards, so a wrong result is the interpreter's.
// Each function sets c to a times the transpose of b, where all are row-major.

// The product's flags leave out _GNU_SOURCE, without which <mutex> cannot use these.
#undef _GLIBCXX_USE_PTHREAD_COND_CLOCKWAIT
#undef _GLIBCXX_USE_PTHREAD_MUTEX_CLOCKLOCK

#include <cutlass/gemm/device/gemm.h>

#include <cute/tensor.hpp>

#include "exported.h"

namespace {

// One mma, with its fragments placed by CuTe's layouts.
template <class Operation, int kDepth, class A, class B, class C>
__global__ void multiply_once(const A* a, const B* b, C* c) {
  using namespace cute;
  const auto mma = make_tiled_mma(Operation{});
  const auto thread = mma.get_slice(threadIdx.x);
  const auto whole_a = make_tensor(make_gmem_ptr(a), Shape<_16, Int<kDepth>>{}, LayoutRight{});
  const auto whole_b = make_tensor(make_gmem_ptr(b), Shape<_8, Int<kDepth>>{}, LayoutRight{});
  const auto whole_c = make_tensor(make_gmem_ptr(c), Shape<_16, _8>{}, LayoutRight{});
  auto fragment_a = thread.partition_fragment_A(whole_a);
  auto fragment_b = thread.partition_fragment_B(whole_b);
  auto fragment_c = thread.partition_fragment_C(whole_c);
  copy(thread.partition_A(whole_a), fragment_a);
  copy(thread.partition_B(whole_b), fragment_b);
  clear(fragment_c);
  gemm(mma, fragment_a, fragment_b, fragment_c);
  copy(fragment_c, thread.partition_C(whole_c));
}

// A whole GEMM in three stages, which also runs cp.async and ldmatrix.
template <int kDepth, class Input, class Output>
void run_gemm(const Input* a, const Input* b, Output* c, int rows, int columns, int depth) {
  using cutlass::gemm::GemmShape;
  using cutlass::layout::ColumnMajor;
  using cutlass::layout::RowMajor;
  using Gemm =
      cutlass::gemm::device::Gemm<Input, RowMajor, Input, ColumnMajor, Output, RowMajor, Output,
                                  cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80, GemmShape<64, 64, 2 * kDepth>,
                                  GemmShape<32, 32, 2 * kDepth>, GemmShape<16, 8, kDepth>,
                                  cutlass::epilogue::thread::LinearCombination<Output, 4, Output, Output>,
                                  cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>, 3, 16 / sizeof(Input),
                                  16 / sizeof(Input), false, cutlass::arch::OpMultiplyAdd>;
  Gemm()({{rows, columns, depth}, {a, depth}, {b, depth}, {c, columns}, {c, columns}, {Output(1), Output(0)}});
}

}  // namespace

using cutlass::bfloat16_t;
using cutlass::tfloat32_t;

#define ONE_MMA(name, Operation, kDepth, A, B, C) \
  EXPORTED void name(const A* a, const B* b, C* c) { multiply_once<cute::Operation, kDepth><<<1, 32>>>(a, b, c); }

ONE_MMA(mma_s8_k16, SM80_16x8x16_S32S8S8S32_TN, 16, int8_t, int8_t, int32_t)
ONE_MMA(mma_u8_k16, SM80_16x8x16_S32U8S8S32_TN, 16, uint8_t, int8_t, int32_t)
ONE_MMA(mma_s8_k32, SM80_16x8x32_S32S8S8S32_TN, 32, int8_t, int8_t, int32_t)
ONE_MMA(mma_u8_k32, SM80_16x8x32_S32U8S8S32_TN, 32, uint8_t, int8_t, int32_t)
ONE_MMA(mma_bf16, SM80_16x8x16_F32BF16BF16F32_TN, 16, bfloat16_t, bfloat16_t, float)
ONE_MMA(mma_tf32, SM80_16x8x8_F32TF32TF32F32_TN, 8, tfloat32_t, tfloat32_t, float)

#define GEMM(name, kDepth, Input, Output)                                                           \
  EXPORTED void name(const Input* a, const Input* b, Output* c, int rows, int columns, int depth) { \
    run_gemm<kDepth>(a, b, c, rows, columns, depth);                                                \
  }

GEMM(gemm_bf16, 16, bfloat16_t, float)
GEMM(gemm_tf32, 8, tfloat32_t, float)
