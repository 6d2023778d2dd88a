// A layer's forward pass: encode the tokens, then gate, up and activation, then down and the weighted sum.
#include "cpu/runtime/forward.h"

#include <algorithm>

namespace moe {
namespace {

constexpr int kMaxRoutes = 16384;  // in one pass, which bounds the scratch
constexpr int kStepColumns = 32;   // a whole number of steps in every codec
constexpr int kStrip = 64;         // output rows in a task: four tiles, for up to four streams from memory
constexpr int kMaxTerms = 2;
constexpr int kTokensPerEncodeTask = 4;

// The inputs of one projection, encoded for its codec, with each term a row of its own.
class EncodedRows {
 public:
  EncodedRows() = default;
  explicit EncodedRows(const Projection& projection) : kernels_(projection.kernels), terms_(projection.terms) {
    // The extra line keeps rows of a power-of-two size out of each other's cache sets.
    stride_ = round_up<size_t>(offset_of(round_up(projection.layout.columns, kStepColumns)), 64) + 64;
  }

  size_t bytes(int rows) const { return rows * terms_ * stride_; }
  void place(uint8_t* start) { start_ = start; }
  const uint8_t* row(int index, int term) const { return at(index, term); }

  // Consumes `values`, which has room for whole steps.
  void encode(int index, int first_column, int count, float* values) const {
    const int padded = round_up(count, kStepColumns);
    std::fill(values + count, values + padded, 0.0f);
    for (int term = 0; term < terms_; ++term) {
      kernels_->encode(values, padded / kernels_->step_columns, at(index, term) + offset_of(first_column),
                       term + 1 < terms_);
    }
  }

 private:
  size_t offset_of(int column) const { return size_t(column / kernels_->step_columns) * kernels_->encoded_step_bytes; }
  uint8_t* at(int index, int term) const { return start_ + (size_t(index) * terms_ + term) * stride_; }

  const CodecKernels* kernels_ = nullptr;
  int terms_ = 0;
  size_t stride_ = 0;
  uint8_t* start_ = nullptr;
};

class Pass {
 public:
  Pass(const Layer& layer, const Batch& batch, Workspace& workspace)
      : layer_(layer), spec_(layer.spec()), tier_(*spec_.tier), batch_(batch), routing_(workspace.routing) {
    workspace.routing.build(batch.ids, batch.tokens, batch.top_k, spec_.experts);
    shared_input_ = !layer.gated() || layer.projection(kGate).kernels == layer.projection(kUp).kernels;
    // Narrower strips read memory less well, but give every thread several tasks.
    while (output_strip_ > kTileRows && layer.width() < 4 * spec_.threads * output_strip_) output_strip_ /= 2;
    lay_out(workspace.scratch);
  }

  void run(Pool& pool) const {
    const int groups = routing_.groups.size();
    if (groups == 0) {
      std::memset(batch_.out, 0, output_bytes());
      return;
    }
    if (spec_.poison) std::memset(batch_.out, 0xff, output_bytes());
    const int encode_tasks = ceil_div<int>(routing_.tokens.size(), kTokensPerEncodeTask);
    pool.run(spec_.threads, encode_tasks, [&](int task, int thread) { encode_tokens(task, thread); });
    pool.run(spec_.threads, groups * hidden_strips(), [&](int task, int thread) { compute_hidden(task, thread); });
    pool.run(spec_.threads, ceil_div(layer_.width(), output_strip_),
             [&](int task, int thread) { compute_output(task * output_strip_, thread); });
  }

 private:
  void lay_out(Pages& scratch) {
    const int routes = routing_.sorted.size();
    const size_t thread_floats = std::max({size_t(round_up(std::max(layer_.width(), batch_.top_k), kStepColumns)),
                                           size_t{2} * Routing::kMaxGroup * kMaxTerms * kStrip,
                                           size_t(routes) * layer_.projection(kDown).terms * output_strip_});
    thread_bytes_ = round_up<size_t>(kPanelBytes + thread_floats * sizeof(float), 4096);
    size_t end = spec_.threads * thread_bytes_, offsets[3] = {};
    for (const Role role : {kUp, kGate, kDown}) {
      if (role == kGate && shared_input_) continue;
      inputs_[role] = EncodedRows(layer_.projection(role));
      offsets[role] = end;
      end += inputs_[role].bytes(role == kDown ? routes : batch_.tokens);
    }
    const size_t weights_offset = end;
    end += routing_.place_of.size() * sizeof(float);

    if (scratch.size() < end) {
      scratch = Pages();  // first, so that both are never held at once
      scratch = Pages(end + end / 4);
    }
    scratch_ = scratch.data();
    if (spec_.poison) std::memset(scratch_, 0xff, end);
    for (const Role role : {kGate, kUp, kDown}) inputs_[role].place(scratch_ + offsets[role]);
    if (shared_input_) inputs_[kGate] = inputs_[kUp];
    weights_ = reinterpret_cast<float*>(scratch_ + weights_offset);
  }

  size_t output_bytes() const { return batch_.tokens * layer_.width() * size_of(batch_.x.type); }
  uint8_t* panel(int thread) const { return scratch_ + thread * thread_bytes_; }
  float* floats(int thread) const { return reinterpret_cast<float*>(panel(thread) + kPanelBytes); }

  void encode_tokens(int task, int thread) const {
    const int first = task * kTokensPerEncodeTask,
              end = std::min<int>(first + kTokensPerEncodeTask, routing_.tokens.size());
    float* values = floats(thread);
    for (int index = first; index < end; ++index) {
      const int token = routing_.tokens[index];
      const auto read = [&](const Matrix& from, int count) {
        tier_.to_floats(from.at(token), from.type, from.column_stride, count, values);
      };
      for (const Role role : {kUp, kGate}) {
        if (role == kGate && shared_input_) continue;
        read(batch_.x, layer_.width());
        inputs_[role].encode(token, 0, layer_.width(), values);
      }
      read(batch_.weights, batch_.top_k);
      std::copy_n(values, batch_.top_k, weights_ + token * batch_.top_k);
    }
  }

  // Rows [first_row, first_row + rows) of one projection, for every route of a group.
  void multiply(Role role, const Routing::Group& group, int first_row, int rows, const uint8_t* next, float* out,
                int stride, int thread) const {
    const Projection& projection = layer_.projection(role);
    const uint8_t* inputs[Routing::kMaxGroup * kMaxTerms];
    int count = 0;
    for (int place = group.first; place < group.first + group.count; ++place) {
      const int index = role == kDown ? place : routing_.sorted[place] / batch_.top_k;
      for (int term = 0; term < projection.terms; ++term) inputs[count++] = inputs_[role].row(index, term);
    }
    projection.kernels->multiply({.layout = &projection.layout,
                                  .tiles = layer_.tiles(group.expert, role, first_row),
                                  .tile_count = ceil_div(rows, kTileRows),
                                  .next_tiles = next,
                                  .inputs = inputs,
                                  .input_count = count,
                                  .out = out,
                                  .out_stride = stride,
                                  .panel = panel(thread)});
  }

  Projected projected(Role role, int expert, int first_row, const float* sums, int index, int stride,
                      float weight) const {
    const int terms = layer_.projection(role).terms;
    return {sums + size_t(index) * terms * stride, terms, stride, weight * layer_.multiplier(expert, role),
            layer_.bias(expert, role, first_row)};
  }

  int hidden_strips() const { return ceil_div(layer_.intermediate(), kStrip); }

  // One strip of the activations of one group.
  void compute_hidden(int task, int thread) const {
    const auto& groups = routing_.groups;
    const Routing::Group& group = groups[task / hidden_strips()];
    const int first_row = task % hidden_strips() * kStrip;
    const int rows = std::min(kStrip, layer_.intermediate() - first_row);
    const Role first_role = layer_.gated() ? kGate : kUp;
    float* up_sums = floats(thread);
    float* gate_sums = layer_.gated() ? up_sums + Routing::kMaxGroup * kMaxTerms * kStrip : up_sums;
    const int next_task = (task + 1) % (groups.size() * hidden_strips());
    const uint8_t* up_tiles = layer_.tiles(group.expert, kUp, first_row);
    const uint8_t* next_tiles =
        layer_.tiles(groups[next_task / hidden_strips()].expert, first_role, next_task % hidden_strips() * kStrip);
    if (layer_.gated()) multiply(kGate, group, first_row, rows, up_tiles, gate_sums, kStrip, thread);
    multiply(kUp, group, first_row, rows, next_tiles, up_sums, kStrip, thread);
    for (int index = 0; index < group.count; ++index) {
      const int place = group.first + index;
      const float weight = spec_.weight_on_input ? weights_[routing_.sorted[place]] : 1;
      alignas(64) float hidden[kStrip];
      tier_.activate(spec_.activation, projected(first_role, group.expert, first_row, gate_sums, index, kStrip, weight),
                     projected(kUp, group.expert, first_row, up_sums, index, kStrip, weight), rows, hidden);
      inputs_[kDown].encode(place, first_row, rows, hidden);
    }
  }

  // One strip of every token's output. Routes are summed in the caller's order, which, unlike the sorted one, does
  // not depend on how the experts are numbered.
  void compute_output(int first_row, int thread) const {
    const int rows = std::min(output_strip_, layer_.width() - first_row), terms = layer_.projection(kDown).terms;
    float* sums = floats(thread);
    const auto& groups = routing_.groups;
    for (size_t index = 0; index < groups.size(); ++index) {
      const uint8_t* next = index + 1 < groups.size()
                                ? layer_.tiles(groups[index + 1].expert, kDown, first_row)
                                : layer_.tiles(groups[0].expert, kDown, (first_row + rows) % layer_.width());
      float* out = sums + size_t(groups[index].first) * terms * output_strip_;
      multiply(kDown, groups[index], first_row, rows, next, out, output_strip_, thread);
    }
    for (int64_t token = 0; token < batch_.tokens; ++token) {
      alignas(64) float total[kStrip] = {};
      for (int route = token * batch_.top_k; route < (token + 1) * batch_.top_k; ++route) {
        const int place = routing_.place_of[route];
        if (place == Routing::kInactive) continue;
        tier_.accumulate(projected(kDown, routing_.expert_at[place], first_row, sums, place, output_strip_, 1),
                         spec_.weight_on_input ? 1 : weights_[route], rows, total);
      }
      tier_.from_floats(total, rows, batch_.x.type,
                        batch_.out + (token * layer_.width() + first_row) * size_of(batch_.x.type));
    }
  }

  const Layer& layer_;
  const LayerSpec& spec_;
  const TierKernels& tier_;
  const Batch& batch_;
  const Routing& routing_;
  bool shared_input_;
  int output_strip_ = kStrip;
  EncodedRows inputs_[3];  // by Role; a row for each token, or for each sorted route in the case of kDown
  uint8_t* scratch_;       // starts with each thread's panel and floats
  size_t thread_bytes_;
  float* weights_;  // by token * top_k + slot
};

}  // namespace

void forward(const Layer& layer, const Batch& batch, Pool& pool, Workspace& workspace) {
  if (batch.tokens == 0) return;
  const int64_t max_tokens = std::max(kMaxRoutes / std::max(batch.top_k, 1), 1);
  const int64_t pass_tokens = ceil_div(batch.tokens, ceil_div(batch.tokens, max_tokens));
  for (int64_t first = 0; first < batch.tokens; first += pass_tokens) {
    const Batch part{.x = batch.x.from_row(first),
                     .ids = batch.ids.from_row(first),
                     .weights = batch.weights.from_row(first),
                     .out = batch.out + first * layer.width() * size_of(batch.x.type),
                     .tokens = std::min(pass_tokens, batch.tokens - first),
                     .top_k = batch.top_k};
    Pass(layer, part, workspace).run(pool);
  }
}

}  // namespace moe
