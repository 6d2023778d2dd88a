// A layer's forward pass: hand the CPU its share, compute the GPU's meanwhile, and add the two in fp32.
#include "cuda/runtime/forward.h"

#include <stdexcept>
#include <utility>

#include "cuda/kernels/hand_off_kernels.h"
#include "cuda/runtime/products.h"

namespace moe::gpu {
namespace {

constexpr int kMaxTokensWithoutHandOff = 1 << 20;  // rows are numbered in 32 bits

// Enqueues one part of a batch, which is as much as one hand-off carries.
class Call {
 public:
  Call(Layer& layer, const Batch& batch, const RouteFilter& filter, bool has_few_tokens, bool is_last_part,
       cudaStream_t stream)
      : layer_(layer),
        workspace_(layer.workspace()),
        batch_(batch),
        filter_(filter),
        has_few_tokens_(has_few_tokens),
        is_last_part_(is_last_part),
        stream_(stream),
        width_(workspace_.spec.width),
        products_(layer, batch, has_few_tokens, stream) {
    products_.poison(batch.out, batch.tokens * width_ * size_of(batch.x.type));
  }

  void run_on_gpu() const {
    for (const Routes& routes : passes_of(all_routes(layer_.device_map())))
      multiply(counting(into_output(sum_of(routes))), layer_.bank());
  }

  void run_on_both(const Streaming& streaming) const {
    if (streaming.break_even_routes > 0) {
      if (const StreamPlan plan = plan_streaming(streaming); !plan.loads.empty())
        return run_streaming(plan, streaming.keeps);
    }
    const Routes resident = all_routes(layer_.device_map());
    const bool is_one_pass = resident.map.count == 0 || batch_.tokens <= products_.scratch().pass_tokens_in_one_range();
    AlsoWithSending also{};
    if (has_few_tokens_) {
      also = {.ready = workspace_.hand_off->doorbell.ready_for_kernels(), .tally = workspace_.sent_blocks.get()};
      if (is_one_pass && resident.map.count) {
        also.resident = resident.map;
        also.inputs = products_.first_inputs(batch_.tokens);
      }
    }
    call_cpu(layer_.host_map(), also);
    Sum last = counting(sum_of(resident));
    if (is_one_pass) {
      products_.multiply(resident, layer_.bank(), also.resident.count > 0,
                         [&](auto... range) { last = in_range(last, range...); });
    } else {
      products_.poison(workspace_.totals.get(), totals_bytes());
      for (const Routes& routes : passes_of(resident)) multiply(sum_of(routes), layer_.bank());
      last = counting(onto_totals(sum_of(all_routes({}))));
    }
    add(into_output(after_cpu(last, layer_.host_map())));
  }

 private:
  Routes all_routes(const SlotMap& map) const {
    return {batch_.ids, batch_.weights, batch_.top_k, filter_, map, nullptr, 0, int(batch_.tokens)};
  }

  std::vector<Routes> passes_of(const Routes& all) const {
    const int size = ceil_div(all.tokens, ceil_div(all.tokens, products_.scratch().pass_tokens()));
    std::vector<Routes> passes;
    for (int first = 0; first < all.tokens; first += size) {
      Routes& pass = passes.emplace_back(all);
      pass.first_row += first;
      pass.tokens = std::min(size, all.tokens - first);
    }
    return passes;
  }

  size_t totals_bytes() const { return batch_.tokens * width_ * sizeof(float); }

  void call_cpu(const SlotMap& map, const AlsoWithSending& also = {}) const {
    const HostLayer& host = *layer_.on_host();
    const Request request{host.handle,  host.forward,  int32_t(batch_.tokens),
                          batch_.top_k, batch_.x.type, layer_.awake_microseconds()};
    check(send_to_host(all_routes(map), batch_.x, width_, request, workspace_.hand_off->on_device, also, stream_),
          "sending tokens to the CPU");
    if (!also.ready) workspace_.hand_off->doorbell.ring(stream_);
  }

  // Has the stream wait for the CPU's share, and the sum add it.
  Sum after_cpu(Sum sum, const SlotMap& map) const {
    workspace_.hand_off->doorbell.await(stream_);
    sum.host_map = map;
    sum.host = workspace_.hand_off->on_device;
    return sum;
  }

  static Sum in_range(Sum sum, int first_column, int columns, const float* route_rows) {
    sum.first_column = first_column;
    sum.columns = columns;
    sum.route_rows = route_rows;
    if (first_column + columns < sum.width) sum.route_counts = {};
    return sum;
  }

  // Runs the sum's routes, and adds them.
  void multiply(const Sum& sum, const uint8_t* bank) const {
    products_.multiply(sum.routes, bank, false, [&](auto... range) { add(in_range(sum, range...)); });
  }

  // Of these routes alone, into the workspace's totals.
  Sum sum_of(const Routes& routes) const {
    Sum sum{};
    sum.routes = routes;
    sum.width = sum.columns = width_;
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

  // Only the routes cross the bus for this, since most tokens may turn out not to need the CPU.
  StreamPlan plan_streaming(const Streaming& streaming) const {
    HandOff& hand_off = *workspace_.hand_off;
    check(send_to_host(all_routes(layer_.host_map()), batch_.x, 0, {}, hand_off.on_device, stream_), "sending routes");
    check(cudaStreamSynchronize(stream_), "waiting for the routes");
    hand_off.worker.throw_if_failed();
    const PackedExperts& experts = layer_.on_host()->experts;
    return {{hand_off.on_host.ids, size_t(batch_.tokens) * batch_.top_k},
            batch_.top_k,
            experts.slots,
            streaming,
            layer_.experts_per_load(),
            experts.cache};
  }

  // By expert, its place among the streamed ones and then its slot if it stays with the CPU; then each load's rows.
  void upload_tables(const StreamPlan& plan, const std::vector<LookAhead::Slots>& places) const {
    std::vector<int32_t> tables;
    for (const int32_t slot : layer_.host_slots()) {
      const int load = slot < 0 ? -1 : plan.load_of[slot];
      tables.push_back(load < 0 ? -1
                                : load * layer_.experts_per_load() +
                                      (std::ranges::find(places[load], slot) - places[load].begin()));
    }
    for (const int32_t slot : layer_.host_slots()) tables.push_back(slot < 0 || plan.load_of[slot] >= 0 ? -1 : slot);
    for (const StreamPlan::Load& load : plan.loads) tables.insert(tables.end(), load.rows.begin(), load.rows.end());
    check(cudaMemcpyAsync(workspace_.streamed_tables.get(), tables.data(), tables.size() * sizeof(int32_t),
                          cudaMemcpyHostToDevice, stream_),
          "uploading the streamed routes");
    check(cudaStreamSynchronize(stream_), "uploading the streamed routes");
  }

  // One buffer is filled while the other's experts run, and the resident experts run while the GPU waits for it.
  void run_streaming(const StreamPlan& plan, std::span<Keep> keeps) const {
    const int experts = workspace_.spec.experts;
    const int per_load = layer_.experts_per_load();
    const LookAhead::Start start = workspace_.look_ahead.begin(&layer_, plan);
    std::vector<LookAhead::Slots> places;
    for (const StreamPlan::Load& load : plan.loads)
      places.push_back(places.size() < 2 ? start.places[places.size()] : load.slots);
    upload_tables(plan, places);
    layer_.count_streamed(plan.routes);

    const int32_t* tables = workspace_.streamed_tables.get();
    const SlotMap left_to_cpu{tables + experts, experts, 0, layer_.host_map().count};
    // Such an output is rounded as coarsely in the end, and has the range of fp32.
    const bool is_narrow = batch_.x.type == Dtype::kBF16 && !layer_.computation().precise && width_ % kStepColumns == 0;
    if (is_narrow) workspace_.hand_off->worker.narrow_next_answer();
    call_cpu(left_to_cpu);
    check(cudaMemsetAsync(workspace_.totals.get(), 0, totals_bytes(), stream_), "clearing sums");

    const bool counts_early = !keeps.empty();  // since a kept expert changes the map that routes are counted by
    const std::vector<Routes> resident =
        layer_.device_map().count ? passes_of(all_routes(layer_.device_map())) : std::vector<Routes>{};
    size_t resident_done = 0;
    const auto run_resident_until = [&](size_t count) {
      for (; resident_done < count; ++resident_done) {
        const Sum sum = onto_totals(sum_of(resident[resident_done]));
        multiply(counts_early ? counting(sum) : sum, layer_.bank());
      }
    };

    Routes routes = all_routes({tables, experts, 0, 0});
    routes.listed_rows = tables + 2 * experts;
    for (size_t load = 0; load < places.size(); ++load) {
      const Workspace::StreamBuffer& buffer = workspace_.stream_buffers[load % 2];
      fill(buffer, layer_, places[load], load < 2 ? start.fetched[load] : LookAhead::Slots{});
      check(cudaStreamWaitEvent(stream_, buffer.filled.get(), 0), "ordering copies");
      routes.map = {tables, experts, int(load) * per_load, int(places[load].size())};
      routes.tokens = plan.loads[load].rows.size();
      for (const Routes& pass : passes_of(routes)) multiply(onto_totals(sum_of(pass)), buffer.bank.get());
      routes.first_row += routes.tokens;
      for (Keep& keep : keeps) {
        if (plan.load_of[keep.expert] != int(load)) continue;
        run_resident_until(resident.size());
        const size_t place = std::ranges::find(places[load], keep.expert) - places[load].begin();
        layer_.admit(buffer.bank.get() + place * layer_.expert_bytes(), keep.expert, keep.evicted, keep.slot, stream_);
        keep.is_kept = true;
      }
      check(cudaEventRecord(buffer.emptied.get(), stream_), "ordering copies");
      run_resident_until(ceil_div(resident.size() * (load + 1), places.size()));
    }
    layer_.release_after_copies(plan.slots);

    Sum last = into_output(after_cpu(onto_totals(sum_of(all_routes({}))), left_to_cpu));
    if (!counts_early) last = counting(last);
    check((is_narrow ? add_up_with_bf16_share : add_up)(last, stream_), "summing routes");
    if (is_last_part_) fetch_ahead(plan.head_start);
  }

  // Once the buffer has been emptied, copies the experts that are not in their places yet.
  void fill(const Workspace::StreamBuffer& buffer, const Layer& from, const LookAhead::Slots& places,
            const LookAhead::Slots& there) const {
    const cudaStream_t copies = workspace_.copies.get();
    check(cudaStreamWaitEvent(copies, buffer.emptied.get(), 0), "ordering copies");
    for (size_t place = 0; place < places.size(); ++place) {
      if (places[place] >= 0 && (place >= there.size() || there[place] != places[place]))
        from.copy_expert(places[place], buffer.bank.get() + place * from.expert_bytes());
    }
    check(cudaEventRecord(buffer.filled.get(), copies), "ordering copies");
  }

  // The link would otherwise stand idle throughout the next layer's attention. More than `most` experts would
  // outlast that, and hold up the copies that the layer turns out to need.
  void fetch_ahead(int most) const {
    const Layer* next = workspace_.look_ahead.next(&layer_);
    if (!next) return;
    ExpertCache* cache = next->on_host()->experts.cache;
    for (int index = 0; index < 2; ++index) {
      LookAhead::Slots slots = workspace_.look_ahead.first_load(next, index);
      std::erase_if(slots, [&](int slot) { return std::ranges::count(next->host_slots(), slot) == 0; });
      if (int(slots.size()) > most) slots.resize(most);
      std::erase_if(slots, [&](int slot) { return cache && !cache->hold(slot); });
      most -= slots.size();
      fill(workspace_.stream_buffers[index], *next, slots, {});
      next->release_after_copies(slots);
      workspace_.look_ahead.note_fetched(next, index, std::move(slots));
    }
  }

  Layer& layer_;
  Workspace& workspace_;
  const Batch& batch_;
  const RouteFilter filter_;
  const bool has_few_tokens_, is_last_part_;
  const cudaStream_t stream_;
  const int width_;
  const Products products_;
};

void enqueue(Layer& layer, const Batch& batch, RouteFilter filter, const Streaming& streaming, cudaStream_t stream) {
  const Workspace& workspace = layer.workspace();
  const int max_tokens = layer.on_host() ? workspace.hand_off_tokens(batch.top_k) : kMaxTokensWithoutHandOff;
  batch.in_parts(max_tokens, workspace.spec.width, [&](const Batch& part) {
    const bool is_last_part = filter.rows_before + part.tokens == batch.tokens;
    const Call call(layer, part, filter, batch.tokens <= kReproducibleTokens, is_last_part, stream);
    if (layer.on_host()) {
      call.run_on_both(streaming);
    } else {
      call.run_on_gpu();
    }
    filter.rows_before += part.tokens;
  });
}

// A graph holds the scratch's address, so that buffer must outlast the layer even if the scratch grows.
void enqueue_in_graph(Layer& layer, const Batch& batch, const RouteFilter& filter, cudaStream_t stream) {
  Workspace& workspace = layer.workspace();
  workspace.captured_scratch.insert(workspace.scratch->buffer());
  enqueue(layer, batch, filter, {}, stream);
}

}  // namespace

void forward(Layer& layer, const Batch& batch, const RouteFilter& filter, const Streaming& streaming,
             cudaStream_t stream) {
  Workspace& workspace = layer.workspace();
  if (batch.top_k < 1 || batch.top_k > workspace.spec.max_top_k) throw std::invalid_argument("top-k is out of range");
  DeviceScratch& scratch = *workspace.scratch;
  const std::lock_guard lock(scratch.mutex);
  HostWorker* worker = layer.on_host() ? &workspace.hand_off->worker : nullptr;
  if (worker) worker->throw_if_failed();
  if (is_capturing(stream)) return enqueue_in_graph(layer, batch, filter, stream);

  // Calls on different streams take turns with the scratch and the workspace.
  check(cudaStreamWaitEvent(stream, scratch.last_call.get(), 0), "ordering calls");
  if (worker) worker->wake();
  try {
    enqueue(layer, batch, filter, streaming, stream);
  } catch (const std::exception& error) {
    // The CPU may have been signalled already, and the stream will never wait for it, so fail the hand-off.
    if (worker) worker->fail(error.what());
    // The next call must still wait for the kernels that were enqueued, since they write to the scratch.
    succeeded(cudaEventRecord(scratch.last_call.get(), stream));
    throw;
  }
  check(cudaEventRecord(scratch.last_call.get(), stream), "ordering calls");
}

}  // namespace moe::gpu
