// A layer's forward pass: hand the CPU its share, compute the GPU's meanwhile, and add the two in fp32.
#include "cuda/runtime/forward.h"

#include <stdexcept>

#include "cuda/runtime/stream_plan.h"

namespace moe::gpu {
namespace {

constexpr int kMaxTokensWithoutHandOff = 1 << 20;  // rows are numbered in 32 bits

class Call {
 public:
  Call(Layer& layer, const Batch& batch, bool has_few_tokens, cudaStream_t stream)
      : layer_(layer),
        workspace_(layer.workspace()),
        batch_(batch),
        has_few_tokens_(has_few_tokens),
        stream_(stream),
        width_(workspace_.spec.width) {
    poison(batch.out, batch.tokens * width_ * size_of(batch.x.type));
  }

  void run_on_gpu() const {
    in_passes(all_routes(layer_.device_map()), [&](const Routes& routes) {
      multiply(routes, layer_.bank());
      add(counting(into_output(sum_of(routes))));
    });
  }

  void run_on_both(const Streaming& streaming) const {
    HandOff& hand_off = *workspace_.hand_off;
    const HostLayer& host = *layer_.on_host();
    const Request request{host.handle,  host.forward,  int32_t(batch_.tokens),
                          batch_.top_k, batch_.x.type, layer_.awake_microseconds()};
    check(send_to_host(all_routes(layer_.host_map()), batch_.x, width_, request, hand_off.on_device, stream_),
          "sending tokens to the CPU");
    std::optional<StreamPlan> plan;
    if (streaming.break_even_routes > 0) plan = plan_streaming(streaming.break_even_routes);
    hand_off.doorbell.ring(stream_);

    const Routes resident = all_routes(layer_.device_map());
    Sum last = counting(sum_of(resident));
    if (!plan && (resident.map.count == 0 || batch_.tokens <= workspace_.pass_tokens(batch_.top_k))) {
      multiply(resident, layer_.bank());
    } else {
      poison(workspace_.totals.get(), batch_.tokens * width_ * sizeof(float));
      const bool may_keep = plan && !streaming.keeps.empty();  // which changes the map that routes are counted by
      in_passes(resident, [&](const Routes& routes) {
        multiply(routes, layer_.bank());
        add(may_keep ? counting(sum_of(routes)) : sum_of(routes));
      });
      if (plan) stream_experts(*plan, streaming.keeps);
      last = onto_totals(sum_of(all_routes({})));
      if (!may_keep) last = counting(last);
    }
    hand_off.doorbell.await(stream_);
    last.host_map = layer_.host_map();
    last.host = hand_off.on_device;
    add(into_output(last));
  }

 private:
  Routes all_routes(const SlotMap& map) const {
    return {batch_.ids, batch_.weights, batch_.top_k, map, nullptr, 0, int(batch_.tokens)};
  }

  template <class Function>
  void in_passes(const Routes& all, const Function& function) const {
    const int size = ceil_div(all.tokens, ceil_div(all.tokens, workspace_.pass_tokens(all.top_k)));
    for (int first = 0; first < all.tokens; first += size) {
      Routes pass = all;
      pass.first_row += first;
      pass.tokens = std::min(size, all.tokens - first);
      function(pass);
    }
  }

  void poison(void* start, size_t bytes) const {
    if (layer_.computation().poison) check(cudaMemsetAsync(start, 0xff, bytes, stream_), "poisoning");
  }

  Inputs inputs_of(Role role, uint8_t* start) const {
    return {start, ceil_div(layer_.projection(role).layout.columns, kStepColumns), layer_.computation().precise ? 2 : 1,
            layer_.kernels(role)->encoding};
  }

  // Leaves the weighted output of every active route in the workspace's sums.
  void multiply(const Routes& routes, const uint8_t* bank) const {
    if (routes.map.count == 0) return;
    poison(workspace_.hidden.get(), workspace_.hidden_bytes(routes.tokens * routes.top_k));
    poison(workspace_.sums.get(), workspace_.sums_bytes(routes.tokens * routes.top_k));
    Product product{};
    product.routes = routes;
    product.bank = bank;
    product.expert_bytes = layer_.expert_bytes();
    product.hidden = inputs_of(kDown, workspace_.hidden.get());
    product.sums = workspace_.sums.get();
    product.activation = layer_.computation().activation;
    product.weight_on_input = layer_.computation().weight_on_input;
    product.projections[1] = layer_.projection(kGate);
    if (!has_few_tokens_) {
      product.sorted = {workspace_.sorted_routes.get(), workspace_.groups.get(), workspace_.sorted_totals.get(),
                        workspace_.counters.get()};
      check(sort_routes(routes, product.sorted, stream_), "sorting routes");
    }
    const auto project = [&](Role role, Phase phase) {
      product.phase = phase;
      product.projections[0] = layer_.projection(role);
      product.inputs = role == kDown ? product.hidden : inputs_of(role, workspace_.inputs.get());
      if (role != kDown) {
        poison(product.inputs.start, workspace_.input_bytes(routes.tokens));
        check(encode_tokens(routes, batch_.x, width_, product.inputs, stream_), "encoding tokens");
      }
      check(layer_.kernels(role)->multiply(product, stream_), "starting the experts' kernel");
    };
    if (!layer_.kernels(kGate)) {
      project(kUp, Phase::kUngated);
    } else if (layer_.kernels(kGate) == layer_.kernels(kUp)) {
      project(kUp, Phase::kGateAndUp);
    } else {
      project(kGate, Phase::kGateAlone);
      project(kUp, Phase::kUpAfterGate);
    }
    project(kDown, Phase::kDown);
  }

  // Of these routes alone, into the workspace's totals.
  Sum sum_of(const Routes& routes) const {
    Sum sum{};
    sum.routes = routes;
    sum.width = width_;
    sum.route_rows = workspace_.sums.get();
    sum.out = reinterpret_cast<uint8_t*>(workspace_.totals.get());
    sum.out_type = Dtype::kF32;
    return sum;
  }

  Sum onto_totals(Sum sum) const {
    sum.earlier = workspace_.totals.get();
    return sum;
  }

  Sum into_output(Sum sum) const {
    sum.out = batch_.out;
    sum.out_type = batch_.x.type;
    return sum;
  }

  Sum counting(Sum sum) const {
    sum.route_counts = layer_.route_counts();
    return sum;
  }

  void add(const Sum& sum) const { check(add_up(sum, stream_), "summing routes"); }

  // Takes the streamed routes out of those that were sent to the CPU, and tells the GPU which they are.
  std::optional<StreamPlan> plan_streaming(double break_even_routes) const {
    check(cudaStreamSynchronize(stream_), "waiting for the routes");
    workspace_.hand_off->worker.throw_if_failed();
    StreamPlan plan({workspace_.hand_off->on_host.ids, size_t(batch_.tokens) * batch_.top_k}, batch_.top_k,
                    layer_.on_host()->experts.slots, break_even_routes, layer_.experts_per_load(),
                    layer_.on_host()->experts.cache);
    if (plan.slots.empty()) return {};
    layer_.count_streamed(plan.routes);
    std::vector<int32_t> slots, rows;
    for (const int32_t slot : layer_.host_slots()) slots.push_back(slot < 0 ? -1 : plan.place_of[slot]);
    for (const std::vector<int32_t>& own : plan.rows) rows.insert(rows.end(), own.begin(), own.end());
    for (const auto& [from, to] : {std::pair{&slots, &workspace_.streamed_slots}, {&rows, &workspace_.streamed_rows}}) {
      check(cudaMemcpyAsync(to->get(), from->data(), from->size() * sizeof(int32_t), cudaMemcpyHostToDevice, stream_),
            "uploading the streamed routes");
    }
    check(cudaStreamSynchronize(stream_), "uploading the streamed routes");
    return plan;
  }

  // One buffer is filled while the other's experts run.
  void stream_experts(const StreamPlan& plan, std::span<Keep> keeps) const {
    const cudaStream_t copies = workspace_.copies.get();
    const int per_load = layer_.experts_per_load();
    Routes routes = all_routes({workspace_.streamed_slots.get(), workspace_.spec.experts, 0, 0});
    routes.listed_rows = workspace_.streamed_rows.get();
    for (size_t load = 0; load < plan.rows.size(); ++load) {
      const Workspace::StreamBuffer& buffer = workspace_.stream_buffers[load % 2];
      routes.map.first = load * per_load;
      routes.map.count = std::min<int>(per_load, plan.slots.size() - routes.map.first);
      routes.tokens = plan.rows[load].size();
      check(cudaStreamWaitEvent(copies, buffer.emptied.get(), 0), "ordering copies");
      for (int index = 0; index < routes.map.count; ++index) {
        layer_.copy_expert(plan.slots[routes.map.first + index], buffer.bank.get() + index * layer_.expert_bytes());
      }
      check(cudaEventRecord(buffer.filled.get(), copies), "ordering copies");
      check(cudaStreamWaitEvent(stream_, buffer.filled.get(), 0), "ordering copies");
      in_passes(routes, [&](const Routes& pass) {
        multiply(pass, buffer.bank.get());
        add(onto_totals(sum_of(pass)));
      });
      // The resident experts have run. The last sum may now take a token of an evicted one for the CPU's, and add
      // zeros.
      for (Keep& keep : keeps) {
        const int index = plan.place_of[keep.expert] - routes.map.first;
        if (index < 0 || index >= routes.map.count) continue;
        layer_.admit(buffer.bank.get() + index * layer_.expert_bytes(), keep.expert, keep.evicted, keep.slot, stream_);
        keep.is_kept = true;
      }
      check(cudaEventRecord(buffer.emptied.get(), stream_), "ordering copies");
      routes.first_row += routes.tokens;
    }
    layer_.release_after_copies(plan.slots);
  }

  Layer& layer_;
  Workspace& workspace_;
  const Batch& batch_;
  const bool has_few_tokens_;
  const cudaStream_t stream_;
  const int width_;
};

void enqueue(Layer& layer, const Batch& batch, const Streaming& streaming, cudaStream_t stream) {
  const Workspace& workspace = layer.workspace();
  const int max_tokens = layer.on_host() ? workspace.hand_off_tokens(batch.top_k) : kMaxTokensWithoutHandOff;
  batch.in_parts(max_tokens, workspace.spec.width, [&](const Batch& part) {
    const Call call(layer, part, batch.tokens <= kReproducibleTokens, stream);
    layer.on_host() ? call.run_on_both(streaming) : call.run_on_gpu();
  });
}

}  // namespace

void forward(Layer& layer, const Batch& batch, const Streaming& streaming, cudaStream_t stream) {
  if (batch.top_k < 1 || batch.top_k > kMaxTopK) throw std::invalid_argument("top-k is out of range");
  Workspace& workspace = layer.workspace();
  const std::lock_guard lock(workspace.mutex);
  HostWorker* worker = layer.on_host() ? &workspace.hand_off->worker : nullptr;
  if (worker) worker->throw_if_failed();
  if (is_capturing(stream)) return enqueue(layer, batch, {}, stream);

  // Calls on different streams take turns with the workspace.
  check(cudaStreamWaitEvent(stream, workspace.last_call.get(), 0), "ordering calls");
  if (worker) worker->wake();
  try {
    enqueue(layer, batch, streaming, stream);
  } catch (const std::exception& error) {
    if (worker) worker->fail(error.what());  // the bell may have rung, with no one to await it
    throw;
  }
  check(cudaEventRecord(workspace.last_call.get(), stream), "ordering calls");
}

}  // namespace moe::gpu
