// The forward passes as torch ops. Only torch's stable ABI is used, so one build serves every release since 2.10.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include "cpu/runtime/process.h"

namespace moe {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// Python has checked all this, with better messages. These checks keep a direct call from corrupting memory.
void require(bool condition) {
  if (!condition)
    throw std::invalid_argument("a moe_plugin op got unsuitable tensors; call it through moe_plugin.Experts or Linear");
}

Matrix view_of(const Tensor& tensor, bool integers) {
  require(tensor.dim() == 2 && tensor.is_cpu());
  const ScalarType scalar = tensor.scalar_type();
  Dtype type;
  if (integers) {
    require(scalar == ScalarType::Int || scalar == ScalarType::Long);
    type = scalar == ScalarType::Int ? Dtype::kI32 : Dtype::kI64;
  } else {
    require(scalar == ScalarType::Float || scalar == ScalarType::BFloat16 || scalar == ScalarType::Half);
    type = scalar == ScalarType::Float ? Dtype::kF32 : scalar == ScalarType::Half ? Dtype::kF16 : Dtype::kBF16;
  }
  return {static_cast<const uint8_t*>(tensor.const_data_ptr()), type, tensor.stride(0), tensor.stride(1)};
}

// Returns the number in a layer's handle. It is a tensor so that compiled graphs take it as an input. An integer would
// be frozen into them, and they are cached across processes.
int64_t value_of(const Tensor& handle) {
  require(handle.is_cpu() && handle.numel() == 1 && handle.scalar_type() == ScalarType::Long);
  return load<int64_t>(handle.const_data_ptr());
}

Tensor experts(Tensor x, Tensor ids, Tensor weights, Tensor handle) {
  Batch batch{view_of(x, false), view_of(ids, true), view_of(weights, false), nullptr, x.size(0), int(ids.size(1))};
  require(ids.size(0) == batch.tokens && weights.size(0) == batch.tokens && weights.size(1) == batch.top_k);
  Tensor out = torch::stable::new_empty(x, {batch.tokens, x.size(1)});
  batch.out = static_cast<uint8_t*>(out.mutable_data_ptr());

  Process process;
  const Layer& layer = process.experts().at(value_of(handle));
  require(x.size(1) == layer.width());
  forward(layer, batch, process.pool(), process.workspace());
  return out;
}

// Returns a linear layer's outputs. It is told their number so that a compiler, which has no layer, knows the result's
// shape.
Tensor linear(Tensor x, Tensor handle, int64_t outputs) {
  const Matrix inputs = view_of(x, false);
  Tensor out = torch::stable::new_empty(x, {x.size(0), outputs});

  Process process;
  const Linear& layer = process.linears().at(value_of(handle));
  require(x.size(1) == layer.inputs() && outputs == layer.outputs());
  layer.forward(inputs, x.size(0), static_cast<uint8_t*>(out.mutable_data_ptr()), process.pool(),
                process.workspace().passes[0].scratch);
  return out;
}

// Returns some rows of a linear layer's weights, in fp32. `ids` has one column.
Tensor rows(Tensor ids, Tensor handle, int64_t columns) {
  const Matrix numbers = view_of(ids, true);
  Tensor out = torch::stable::new_empty(ids, {ids.size(0), columns}, ScalarType::Float);

  Process process;
  const Linear& layer = process.linears().at(value_of(handle));
  require(ids.size(1) == 1 && columns == layer.inputs());
  layer.decode_rows(numbers, ids.size(0), static_cast<float*>(out.mutable_data_ptr()), process.pool());
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY(moe_plugin, library) {
  library.def("experts(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor handle) -> Tensor");
  library.def("linear(Tensor x, Tensor handle, int outputs) -> Tensor");
  library.def("rows(Tensor ids, Tensor handle, int columns) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(moe_plugin, CPU, library) {
  library.impl("experts", TORCH_BOX(&experts));
  library.impl("linear", TORCH_BOX(&linear));
  library.impl("rows", TORCH_BOX(&rows));
}

}  // namespace moe
