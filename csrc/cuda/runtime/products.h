// Launches the kernels that take one pass's routes through the three projections.
#pragma once

#include <utility>

#include "cuda/runtime/layer.h"
#include "cuda/runtime/memory/scratch.h"

namespace moe::gpu {

// The matrix products of one call. It chooses their kernel, and divides the scratch for them.
class Products {
 public:
  Products(const Layer& layer, const Batch& batch, bool has_few_tokens, cudaStream_t stream)
      : layer_(layer),
        workspace_(layer.workspace()),
        x_(batch.x),
        stream_(stream),
        kernel_(has_few_tokens ? Kernel::kFewTokens : kernel_for_many(layer, batch)),
        scratch_(workspace_, needs(batch.top_k)) {}

  const Scratch& scratch() const { return scratch_; }

  // Returns where the first projection's inputs go, for a caller that encodes them itself.
  Inputs first_inputs(int tokens) const {
    const Scratch::Pass pass = scratch_.divide(tokens);
    poison(pass.inputs, pass.hidden - pass.inputs);
    return inputs_of(has_gate_of_its_own() ? kGate : kUp, pass.inputs);
  }

  // Runs the routes through their experts, and calls `add(first_column, columns, rows)` for each range of columns.
  // By then `rows` has the weighted outputs of all active routes.
  template <class Add>
  void multiply(const Routes& routes, const uint8_t* bank, bool is_encoded, const Add& add) const {
    const int width = workspace_.spec.width;
    if (routes.map.count == 0) {
      add(0, width, nullptr);
      return;
    }
    const Scratch::Pass pass = scratch_.divide(routes.tokens);
    Product product = product_of(routes, bank, pass);
    poison(pass.hidden, pass.end - pass.hidden);
    if (kernel_ != Kernel::kFewTokens)
      check(sort_routes(routes, product.sorted, group_routes(kernel_), stream_), "sorting routes");
    const auto project = [&](Role role, Phase phase) {
      product.inputs = inputs_of(role, pass.inputs);
      if (!std::exchange(is_encoded, false)) {
        poison(pass.inputs, pass.hidden - pass.inputs);
        check(encode_tokens(routes, x_, width, product.inputs, stream_), "encoding tokens");
      }
      start(product, role, phase, 0, workspace_.spec.intermediate);
    };
    if (has_gate_of_its_own()) project(kGate, Phase::kGateAlone);
    project(kUp, phase_of_up());
    product.inputs = product.hidden;
    for (int first = 0; first < width; first += pass.columns) {
      const int columns = std::min(pass.columns, width - first);
      if (first) poison(pass.sums, pass.end - pass.sums);
      start(product, kDown, Phase::kDown, first, columns);
      add(first, columns, product.sums);
    }
  }

  // Fills the bytes with NaN, if the layer asks for that.
  void poison(void* start, size_t bytes) const {
    if (layer_.computation().poison) check(cudaMemsetAsync(start, 0xff, bytes, stream_), "poisoning");
  }

 private:
  static Kernel kernel_for_many(const Layer& layer, const Batch& batch) {
    if (!layer.is_pipelined()) return Kernel::kPlain;
    const bool has_large_groups = batch.tokens * batch.top_k > int64_t{kGroupRoutes} * layer.workspace().spec.experts;
    return has_large_groups ? Kernel::kPipelinedLarge : Kernel::kPipelined;
  }

  // Returns whether the gate has another codec than up, and so needs a launch of its own.
  bool has_gate_of_its_own() const { return layer_.kernels(kGate) && layer_.kernels(kGate) != layer_.kernels(kUp); }

  Phase phase_of_up() const {
    if (has_gate_of_its_own()) return Phase::kUpAfterGate;
    return layer_.kernels(kGate) ? Phase::kGateAndUp : Phase::kUngated;
  }

  Inputs inputs_of(Role role, uint8_t* start) const {
    const CodecKernels& kernels = *layer_.kernels(role);
    const bool is_pipelined = kernel_ == Kernel::kPipelined || kernel_ == Kernel::kPipelinedLarge;
    return {start, ceil_div(layer_.projection(role).layout.columns, kStepColumns), layer_.computation().precise != 0,
            is_pipelined ? kernels.pipelined_encoding : kernels.encoding,
            rule_for_inputs(layer_.computation().activation)};
  }

  Scratch::Needs needs(int top_k) const {
    if (!layer_.kernels(kUp)) return {0, 0, 0, top_k};
    const auto row_bytes = [&](Role role) -> size_t { return inputs_of(role, nullptr).row_bytes(); };
    if (!has_gate_of_its_own()) return {row_bytes(kUp), row_bytes(kDown), 0, top_k};
    return {std::max(row_bytes(kGate), row_bytes(kUp)), row_bytes(kDown),
            round_up(workspace_.spec.intermediate, kStepColumns), top_k};
  }

  Product product_of(const Routes& routes, const uint8_t* bank, const Scratch::Pass& pass) const {
    Product product{};
    product.kernel = kernel_;
    product.routes = routes;
    product.sorted = {workspace_.sorted_routes.get(), workspace_.groups.get(), workspace_.sorted_totals.get(),
                      workspace_.counters.get()};
    product.bank = bank;
    product.expert_bytes = layer_.expert_bytes();
    product.projections[1] = layer_.projection(kGate);
    product.hidden = inputs_of(kDown, pass.hidden);
    product.sums = reinterpret_cast<float*>(pass.sums);
    product.activation = layer_.computation().activation;
    product.weight_on_input = layer_.computation().weight_on_input;
    return product;
  }

  void start(Product product, Role role, Phase phase, int first_row, int rows) const {
    product.phase = phase;
    product.projections[0] = layer_.projection(role);
    product.first_strip = first_row / kStepColumns;
    product.strips = ceil_div(rows, kStepColumns);
    check(layer_.kernels(role)->multiply(product, stream_), "starting the experts' kernel");
  }

  const Layer& layer_;
  const Workspace& workspace_;
  const Matrix x_;
  const cudaStream_t stream_;
  const Kernel kernel_;
  const Scratch scratch_;
};

}  // namespace moe::gpu
