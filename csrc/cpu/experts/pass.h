// One pass over some tokens: encode them, then gate, up and activation, then down and the weighted sum.
#pragma once

#include <algorithm>
#include <atomic>
#include <utility>

#include "cpu/experts/forward.h"

namespace moe {

inline constexpr int kMaxTerms = 2;
inline constexpr int kTokensPerEncodeTask = 4;
inline constexpr int kTokensPerSumTask = 64;
inline constexpr int kTileSumsOfRoute = 2 * kMaxTerms * kStepColumns;  // for a step of the gate and of up
static_assert(kMaxGroup * kMaxTerms <= kMaxInputs);

// The forward pass of a layer over a batch whose routes fit the scratch memory.
class Pass {
 public:
  // The memory has the batch's routing. A pass runs whole, or else in waves of experts, with the same result.
  Pass(const Layer& layer, const Batch& batch, PassMemory& memory, Pool& pool, bool runs_in_waves)
      : layer_(layer),
        spec_(layer.spec()),
        tier_(*spec_.tier),
        batch_(batch),
        routing_(memory.routing),
        pool_(pool),
        groups_(routing_.groups),
        runs_in_waves_(runs_in_waves) {
    shared_input_ = !layer.gated() || layer.kernels(kGate) == layer.kernels(kUp);
    // The hardware prefetches only along unbroken runs, and a strip of down is a short one.
    const bool reads_by_expert =
        batch.tokens <= kReproducibleTokens && layer.read_ahead().next() == ReadAhead::kByHardware;
    shared_sums_ =
        runs_in_waves || (group_count() > 1 && (reads_by_expert || layer.cut(kDown, 1, batch.tokens) != kWhole));
    // The sums are laid out by these strips, so they are the same in every wave.
    cuts_[kDown] = layer.cut(kDown, shared_sums_ && !runs_in_waves ? group_count() : 1, batch.tokens);
    lay_out(memory.scratch);
  }

  // Runs the whole pass.
  void run() {
    begin();
    if (groups_.empty()) return;
    run_gate_and_up();
    if (!shared_sums_)
      return for_strips(kDown, 1, [&](int share, int task, int thread) { compute_output(share, task, thread); });
    // Each group has tasks of its own, which gives more tasks and longer runs. The sums take one more phase.
    run_down();
    finish();
  }

  // Encodes the tokens. In waves, `run_wave` and `finish` follow.
  void begin() const {
    if (routing_.groups.empty()) {
      std::memset(batch_.out, 0, output_bytes());
      return;
    }
    if (spec_.computation.poison) std::memset(batch_.out, 0xff, output_bytes());
    pool_.run(division().thread_group(), ceil_div<int>(routing_.tokens.size(), kTokensPerEncodeTask),
              [&](int task, int thread) { encode_tokens(task, thread); });
  }

  // Runs the routes to these experts. Nothing of those is read afterwards.
  void run_wave(std::span<const int> experts) {
    wave_.clear();
    for (const int expert : experts) {
      const auto groups = std::ranges::equal_range(routing_.groups, expert, {}, &Routing::Group::expert);
      wave_.insert(wave_.end(), groups.begin(), groups.end());
      if (!groups.empty()) keep_scaling(expert);
    }
    groups_ = wave_;
    if (groups_.empty()) return;
    run_gate_and_up();
    run_down();
  }

  // Sums the routes of each token.
  void finish() const {
    if (routing_.groups.empty()) return;
    const int runs = ceil_div<int>(batch_.tokens, kTokensPerSumTask);
    for_strips(kDown, runs, [&](int share, int task, int) {
      const Strip strip = strip_at(share, kDown, task / runs);
      const int first = task % runs * kTokensPerSumTask;
      sum_routes(strip, sums_of(strip), first, std::min<int>(first + kTokensPerSumTask, batch_.tokens));
    });
  }

 private:
  int group_count() const { return groups_.size(); }

  template <class Function>
  void for_strips(Role role, int tasks_per_strip, const Function& function) const {
    pool_.run_on_nodes(
        division().thread_group(), [&](int share) { return strip_count(share, role) * tasks_per_strip; }, function);
  }

  void run_gate_and_up() {
    cuts_[kUp] = layer_.cut(kUp, group_count(), batch_.tokens);
    if (cuts_[kUp] != kTiles)
      return for_strips(kUp, group_count(),
                        [&](int share, int task, int thread) { compute_hidden(share, task, thread); });
    std::fill_n(tiles_done_, routing_.sorted.size() * hidden_steps(), 0);
    for_strips(kUp, group_count() * layer_.parts_of_strip(kUp, kTiles),
               [&](int share, int task, int thread) { compute_hidden_tile(share, task, thread); });
  }

  void run_down() const {
    for_strips(kDown, group_count(), [&](int share, int task, int thread) { project_down(share, task, thread); });
  }

  bool has_down_bias() const { return layer_.product(kDown).matrix().slices[0].part.has_bias; }

  // Returns the size of the copy of an expert's down bias and multiplier, which a pass in waves keeps.
  int scaling_floats() const { return (has_down_bias() ? round_up(layer_.width(), kTileRows) : 0) + kTileRows; }
  float* kept_bias(int expert) const { return scalings_ + size_t(expert) * scaling_floats(); }
  float& kept_multiplier(int expert) const { return kept_bias(expert + 1)[-1]; }

  void keep_scaling(int expert) const {
    for (const MatrixSlice& slice : layer_.product(kDown).matrix().slices) {
      const PackedRows& part = slice.part;
      if (part.has_bias && part.rows)
        std::copy_n(slice.bias(expert, part.first_row), round_up(part.rows, kTileRows),
                    kept_bias(expert) + part.first_row);
      kept_multiplier(expert) = slice.multiplier(expert);
    }
  }

  int hidden_steps() const { return ceil_div(layer_.layout(kUp).rows, kStepColumns); }
  size_t down_inputs() const { return routing_.sorted.size() * layer_.terms(kDown); }

  // Divides the scratch memory among the buffers.
  void lay_out(CallMemory& memory) {
    size_t end = 0;
    size_t offsets[3] = {};
    size_t kernel_bytes = 0;
    const auto reserve = [&](size_t bytes) { return std::exchange(end, end + round_up<size_t>(bytes, 64)); };
    for (const Role role : {kUp, kGate, kDown}) {
      if (role == kGate && shared_input_) continue;
      const RefinementRule rule = role == kDown ? kRuleForActivations : rule_for_inputs(spec_.computation.activation);
      inputs_[role] = layer_.product(role).input_rows(rule);
      offsets[role] = reserve(inputs_[role].bytes(role == kDown ? routing_.sorted.size() : batch_.tokens));
      kernel_bytes = std::max<size_t>(kernel_bytes, layer_.kernels(role)->scratch_bytes);
    }
    const size_t weights_offset = reserve(routing_.place_of.size() * sizeof(float));
    const size_t sums_offset =
        reserve(shared_sums_ ? down_inputs() * round_up(layer_.width(), kTileRows) * sizeof(float) : 0);
    const size_t scalings_offset = reserve(runs_in_waves_ ? sizeof(float) * spec_.experts.slots * scaling_floats() : 0);
    const bool may_take_tiles = layer_.cut(kUp, runs_in_waves_ ? 1 : group_count(), batch_.tokens) == kTiles;
    const size_t tile_places = may_take_tiles ? routing_.sorted.size() * hidden_steps() : 0;
    const size_t tile_sums_offset = reserve(tile_places * kTileSumsOfRoute * sizeof(float));
    const size_t tiles_done_offset = reserve(tile_places * sizeof(int));
    uint8_t* shared = memory.shared.at_least(end);
    for (const Role role : {kGate, kUp, kDown}) inputs_[role].place(shared + offsets[role]);
    if (shared_input_) inputs_[kGate] = inputs_[kUp];
    weights_ = reinterpret_cast<float*>(shared + weights_offset);
    sums_ = reinterpret_cast<float*>(shared + sums_offset);
    scalings_ = reinterpret_cast<float*>(shared + scalings_offset);
    tile_sums_ = reinterpret_cast<float*>(shared + tile_sums_offset);
    tiles_done_ = reinterpret_cast<int*>(shared + tiles_done_offset);

    const size_t floats =
        std::max({size_t(round_up(std::max(layer_.width(), batch_.top_k), kStepColumns)),
                  size_t{2} * kMaxInputs * kStripRows, shared_sums_ ? 0 : down_inputs() * kStripRows});
    by_thread_ = ThreadScratch(memory.by_thread, spec_.threads, kernel_bytes, floats);

    if (!spec_.computation.poison || groups_.empty()) return;
    std::memset(shared, 0xff, end);
    by_thread_.poison();
  }

  size_t output_bytes() const { return batch_.tokens * layer_.width() * size_of(batch_.out_type()); }
  float* sums_of(const Strip& strip) const { return sums_ + strip.first_row * down_inputs(); }

  const Division& division() const { return layer_.division(); }
  int strip_count(int share, Role role) const { return division().strips(role, cuts_[role], share).size(); }

  // Returns one of a share's strips. The index wraps around.
  Strip strip_at(int share, Role role, int index) const {
    return division().strips(role, cuts_[role], share)[index % strip_count(share, role)];
  }

  const Routing::Group& group(int index) const { return groups_[index % group_count()]; }

  const uint8_t* tiles(const Strip& strip, const Routing::Group& routes, Role role) const {
    return layer_.product(role).tiles(routes.expert, strip);
  }

  void encode_tokens(int task, int thread) const {
    const int first = task * kTokensPerEncodeTask;
    const int end = std::min<int>(first + kTokensPerEncodeTask, routing_.tokens.size());
    float* values = by_thread_.floats(thread);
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

  // Multiplies a strip of one of an expert's matrices by the inputs of every route of a group.
  void multiply(Role role, const Strip& strip, const Routing::Group& routes, const uint8_t* next, float* out,
                int thread, int out_stride) const {
    const auto row_of = [&](int index) {
      const int place = routes.first + index;
      return role == kDown ? place : routing_.sorted[place] / batch_.top_k;
    };
    layer_.product(role).multiply(routes.expert, strip, inputs_[role], routes.count, row_of,
                                  {.out = out,
                                   .out_stride = out_stride,
                                   .next_tiles = next,
                                   .scratch = by_thread_.for_kernel(thread),
                                   .may_round_differently = batch_.tokens > kReproducibleTokens,
                                   .read_ahead = layer_.read_ahead().next()});
  }

  // Returns how a route's sums become outputs. After its wave, an expert may have left RAM.
  Projected projected(Role role, const Strip& strip, int expert, const float* sums, int index, float weight) const {
    const MatrixProduct& product = layer_.product(role);
    if (role != kDown || !runs_in_waves_) return product.projected(expert, strip, sums, index, weight);
    const float* bias = has_down_bias() ? kept_bias(expert) + strip.first_row : nullptr;
    return product.projected(strip, sums, index, weight * kept_multiplier(expert), bias);
  }

  // Computes one strip of the activations of one group.
  void compute_hidden(int share, int task, int thread) const {
    const int per_group = strip_count(share, kUp);
    const Strip strip = strip_at(share, kUp, task);
    const Routing::Group& routes = group(task / per_group);
    const Role first_role = layer_.gated() ? kGate : kUp;
    float* up_sums = by_thread_.floats(thread);
    float* gate_sums = layer_.gated() ? up_sums + kMaxInputs * kStripRows : up_sums;
    const uint8_t* next = tiles(strip_at(share, kUp, task + 1), group((task + 1) / per_group), first_role);
    if (layer_.gated()) multiply(kGate, strip, routes, tiles(strip, routes, kUp), gate_sums, thread, strip.stride());
    multiply(kUp, strip, routes, next, up_sums, thread, strip.stride());
    activate(strip, routes, gate_sums, up_sums);
  }

  // Computes one tile of the gate or of up. The thread that ends the last of a strip's goes on to the activations.
  void compute_hidden_tile(int share, int task, int thread) const {
    const int parts = layer_.parts_of_strip(kUp, kTiles);
    const int per_group = strip_count(share, kUp);
    const auto role_of = [&](int index) { return index % parts < parts - 2 ? kGate : kUp; };
    const Strip strip = strip_at(share, kUp, task / parts);
    const Strip following = strip_at(share, kUp, (task + 1) / parts);
    const Routing::Group& routes = group(task / parts / per_group);
    const size_t place = size_t(routes.first) * hidden_steps() + strip.first_row / kStepColumns * routes.count;
    float* up_sums = tile_sums_ + place * kTileSumsOfRoute;
    float* gate_sums = layer_.gated() ? up_sums + routes.count * kTileSumsOfRoute / 2 : up_sums;
    if (const int row = task % 2 * kTileRows; row < strip.rows) {
      const Strip next{following.slice, following.first_row + kTileRows - row, 0};
      multiply(role_of(task), {strip.slice, strip.first_row + row, std::min(kTileRows, strip.rows - row)}, routes,
               tiles(next, group((task + 1) / parts / per_group), role_of(task + 1)),
               (role_of(task) == kGate ? gate_sums : up_sums) + row, thread, strip.stride());
    }
    if (std::atomic_ref(tiles_done_[place]).fetch_add(1) == parts - 1) activate(strip, routes, gate_sums, up_sums);
  }

  void activate(const Strip& strip, const Routing::Group& routes, const float* gate_sums, const float* up_sums) const {
    const Role first_role = layer_.gated() ? kGate : kUp;
    for (int index = 0; index < routes.count; ++index) {
      const int place = routes.first + index;
      const float weight = spec_.computation.weight_on_input ? weights_[routing_.sorted[place]] : 1;
      alignas(64) float hidden[kStripRows];
      tier_.activate(spec_.computation.activation,
                     projected(first_role, strip, routes.expert, gate_sums, index, weight),
                     projected(kUp, strip, routes.expert, up_sums, index, weight), strip.rows, hidden);
      inputs_[kDown].encode(place, strip.first_row, strip.rows, hidden);
    }
  }

  // Multiplies a strip of down for one group. `sums` has room for the strip of every route.
  void multiply_down(const Strip& strip, const Routing::Group& routes, const uint8_t* next, float* sums,
                     int thread) const {
    multiply(kDown, strip, routes, next, sums + size_t(routes.first) * layer_.terms(kDown) * strip.stride(), thread,
             strip.stride());
  }

  // Computes one strip of the down projection of one group.
  void project_down(int share, int task, int thread) const {
    const int per_group = strip_count(share, kDown);
    const Strip strip = strip_at(share, kDown, task);
    const uint8_t* next = tiles(strip_at(share, kDown, task + 1), group((task + 1) / per_group), kDown);
    multiply_down(strip, group(task / per_group), next, sums_of(strip), thread);
  }

  // Computes one strip of every token's output.
  void compute_output(int share, int task, int thread) const {
    const Strip strip = strip_at(share, kDown, task);
    const Strip following = strip_at(share, kDown, task + 1);
    for (int index = 0; index < group_count(); ++index) {
      const uint8_t* next = tiles(index + 1 < group_count() ? strip : following, group(index + 1), kDown);
      multiply_down(strip, group(index), next, by_thread_.floats(thread), thread);
    }
    sum_routes(strip, by_thread_.floats(thread), 0, batch_.tokens);
  }

  MOE_INLINE void prefetch_sums(const Strip& strip, const float* sums, int place) const {
    if (place == Routing::kInactive) return;
    const size_t count = layer_.terms(kDown) * strip.stride();
    for (size_t index = 0; index < count; index += kTileRows) __builtin_prefetch(sums + place * count + index);
  }

  // Writes a strip of these tokens' outputs. Routes are summed in the caller's order, which, unlike the sorted one,
  // does not depend on how the experts are numbered.
  void sum_routes(const Strip& strip, const float* sums, int64_t first_token, int64_t end_token) const {
    constexpr int kTokensAhead = 4;
    for (int64_t token = first_token; token < end_token; ++token) {
      alignas(64) float total[kStripRows] = {};
      for (int route = token * batch_.top_k; route < (token + 1) * batch_.top_k; ++route) {
        const int place = routing_.place_of[route];
        if (place == Routing::kInactive) continue;
        if (token + kTokensAhead < end_token)
          prefetch_sums(strip, sums, routing_.place_of[route + kTokensAhead * batch_.top_k]);
        tier_.accumulate(projected(kDown, strip, routing_.expert_at[place], sums, place, 1),
                         spec_.computation.weight_on_input ? 1 : weights_[route], strip.rows, total);
      }
      tier_.from_floats(total, strip.rows, batch_.out_type(),
                        batch_.out + (token * layer_.width() + strip.first_row) * size_of(batch_.out_type()));
    }
  }

  const Layer& layer_;
  const CpuLayerSpec& spec_;
  const TierKernels& tier_;
  const Batch batch_;
  const Routing& routing_;
  Pool& pool_;
  std::span<const Routing::Group> groups_;  // those that are being computed
  std::vector<Routing::Group> wave_;
  const bool runs_in_waves_;
  bool shared_input_, shared_sums_;
  Cut cuts_[3] = {};       // for kUp and kDown
  EncodedRows inputs_[3];  // by Role; a row for each token, or for each sorted route in the case of kDown
  float* weights_;         // by token * top_k + slot
  float* sums_;            // by strip, sorted route and term, if they are shared
  float* scalings_;        // by expert, if it runs in waves
  float* tile_sums_;       // by group, step, projection, route and term, if tiles are tasks
  int* tiles_done_;        // by group and step
  ThreadScratch by_thread_;
};

}  // namespace moe
