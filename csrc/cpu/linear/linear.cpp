#include "cpu/linear/linear.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <stdexcept>
#include <string>
#include <tuple>

#include "cpu/runtime/layer_call.h"

namespace moe {
namespace {

constexpr int kTokensPerCall = 8 * kMaxGroup;  // which bounds the scratch
constexpr int kTokensPerEncoding = 4;
constexpr int kLeastTasksOfThread = 8;  // with fewer, threads stand idle at the end

// Returns the trial that all layers with these kernels and sizes share. A model has one such layer in each block, so
// the trial ends within a token or two. The caller must hold the process's lock.
ReadAheadTrial* shared_trial(const CodecKernels* kernels, int inputs, size_t bytes, int threads) {
  static auto& trials = *new std::map<std::tuple<const CodecKernels*, int, size_t, int>, ReadAheadTrial>;
  return &trials[{kernels, inputs, bytes, threads}];
}

}  // namespace

// Some tokens' way through the layer: they are encoded, and then multiplied in groups whose inputs stay in L2.
class Linear::Call {
 public:
  Call(const Linear& layer, const Matrix& x, int tokens, uint8_t* out, bool is_large_batch)
      : layer_(layer),
        x_(x),
        tokens_(tokens),
        out_(out),
        is_large_batch_(is_large_batch),
        groups_(ceil_div(tokens, kMaxGroup)),
        tasks_(layer.tasks_[cut()]) {}

  void run(Pool& pool, CallMemory& memory) {
    lay_out(memory);
    pool.run(layer_.thread_group_, ceil_div(tokens_, kTokensPerEncoding),
             [&](int task, int thread) { encode(task * kTokensPerEncoding, thread); });
    pool.run_on_nodes(
        layer_.thread_group_, [&](int share) { return int(tasks_[share].size()) * groups_; },
        [&](int share, int index, int thread) { multiply(tasks_[share], index, thread); });
  }

 private:
  Cut cut() const {
    const int64_t tasks = kLeastTasksOfThread * layer_.thread_group_.threads;
    const int64_t rows_a_task = int64_t{layer_.outputs_} * groups_ / tasks;
    if (rows_a_task >= kStripRows) return kWhole;
    return rows_a_task >= kStripRows / 2 ? kHalves : kTiles;
  }

  // Divides the scratch memory: encoded inputs for each codec, and for each thread its kernel's and then its floats.
  void lay_out(CallMemory& memory) {
    std::vector<size_t> offsets;
    size_t shared_bytes = 0;
    size_t kernel_bytes = 0;
    inputs_.reserve(layer_.parts_.size());
    for (const Part& part : layer_.parts_) {
      const bool has_own_inputs = part.encoded_by == int(inputs_.size());
      inputs_.push_back(part.product.input_rows(rule_for_inputs(Activation{})));
      offsets.push_back(has_own_inputs ? shared_bytes : offsets[part.encoded_by]);
      if (has_own_inputs) shared_bytes += inputs_.back().bytes(tokens_);
      kernel_bytes = std::max<size_t>(kernel_bytes, part.product.kernels()->scratch_bytes);
    }
    uint8_t* const shared = memory.shared.at_least(shared_bytes);
    for (size_t index = 0; index < inputs_.size(); ++index) inputs_[index].place(shared + offsets[index]);

    const size_t floats = std::max(round_up(layer_.inputs(), kStepColumns), kMaxInputs * kStripRows);
    by_thread_ = ThreadScratch(memory.by_thread, layer_.thread_group_.threads, kernel_bytes, floats);

    if (!layer_.poison_) return;
    std::memset(shared, 0xff, shared_bytes);
    std::memset(out_, 0xff, size_t(tokens_) * layer_.outputs_ * size_of(x_.type));
    by_thread_.poison();
  }

  void encode(int first_token, int thread) const {
    for (int token = first_token; token < std::min(first_token + kTokensPerEncoding, tokens_); ++token) {
      for (int index = 0; index < int(inputs_.size()); ++index) {
        if (layer_.parts_[index].encoded_by != index) continue;
        layer_.tier_.to_floats(x_.at(token), x_.type, x_.column_stride, layer_.inputs(), by_thread_.floats(thread));
        inputs_[index].encode(token, 0, layer_.inputs(), by_thread_.floats(thread));
      }
    }
  }

  // Computes one strip of the outputs of one group of tokens.
  void multiply(const std::vector<Task>& tasks, int index, int thread) const {
    const int group = index / tasks.size();
    const int first = tokens_ * group / groups_;
    const int count = tokens_ * (group + 1) / groups_ - first;
    const auto& [part_index, strip] = tasks[index % tasks.size()];
    const Task& next = tasks[(index + 1) % tasks.size()];
    const Part& part = layer_.parts_[part_index];
    float* const sums = by_thread_.floats(thread);
    part.product.multiply(0, strip, inputs_[part_index], count, [first](int token) { return first + token; },
                          {.out = sums,
                           .out_stride = strip.stride(),
                           .next_tiles = layer_.parts_[next.part].product.tiles(0, next.strip),
                           .scratch = by_thread_.for_kernel(thread),
                           .may_round_differently = is_large_batch_,
                           .read_ahead = layer_.read_ahead_->next()});
    for (int token = 0; token < count; ++token) {
      alignas(64) float values[kStripRows] = {};
      layer_.tier_.accumulate(part.product.projected(0, strip, sums, token, 1), 1, strip.rows, values);
      const size_t element = size_t(first + token) * layer_.outputs_ + part.first_output + strip.first_row;
      layer_.tier_.from_floats(values, strip.rows, x_.type, out_ + element * size_of(x_.type));
    }
  }

  const Linear& layer_;
  const Matrix x_;
  const int tokens_;
  uint8_t* const out_;
  const bool is_large_batch_;
  const int groups_;
  const TasksByShare& tasks_;
  std::vector<EncodedRows> inputs_;  // by part
  ThreadScratch by_thread_;
};

Linear::Linear(const LinearSpec& spec, const Topology& topology)
    : tier_(*spec.tier), poison_(spec.poison), thread_group_(topology.thread_group(spec.threads)) {
  for (TasksByShare& tasks : tasks_) tasks.resize(thread_group_.shares.size());
  for (int index = 0; index < spec.part_count; ++index) {
    const LinearPart& part = spec.parts[index];
    const PackedMatrix matrix{part.layout, {part.slices, part.slices + part.slice_count}};
    int encoded_by = 0;
    while (spec.parts[encoded_by].kernels != part.kernels) ++encoded_by;
    parts_.push_back({{matrix, part.kernels, spec.precise}, outputs_, encoded_by});
    outputs_ += part.layout.rows;
    for (const MatrixSlice& slice : matrix.slices) bytes_ += slice.slot_bytes;
    for (const Cut cut : {kWhole, kHalves, kTiles}) {
      const auto by_share = strips_by_share(matrix, thread_group_, kStripRows >> cut);
      for (size_t share = 0; share < by_share.size(); ++share) {
        for (const Strip& strip : by_share[share]) tasks_[cut][share].push_back({index, strip});
      }
    }
  }
  read_ahead_ = shared_trial(spec.parts[0].kernels, inputs(), bytes_, thread_group_.threads);
}

void Linear::forward(const Matrix& x, int64_t tokens, uint8_t* out, Pool& pool, CallMemory& memory) const {
  const auto start = std::chrono::steady_clock::now();
  const LayerCall layer_call(pool, thread_group_, tokens);
  const bool is_large_batch = tokens > kReproducibleTokens;
  for (int64_t first = 0; first < tokens; first += kTokensPerCall) {
    const int count = std::min<int64_t>(kTokensPerCall, tokens - first);
    Call(*this, x.from_row(first), count, out + first * outputs_ * size_of(x.type), is_large_batch).run(pool, memory);
  }
  layer_call.note(bytes_);
  if (tokens > 0 && !is_large_batch)
    read_ahead_->note(bytes_, std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count());
}

void Linear::decode_rows(const Matrix& ids, int64_t count, float* out, Pool& pool) const {
  pool.run(thread_group_, count, [&](int index, int) {
    const uint8_t* const id = ids.at(index);
    decode_row(ids.type == Dtype::kI32 ? load<int32_t>(id) : load<int64_t>(id), out + int64_t{index} * inputs());
  });
}

void Linear::decode_row(int64_t row, float* out) const {
  for (const Part& part : parts_) {
    const int64_t row_of_part = row - part.first_output;
    for (const MatrixSlice& slice : part.product.matrix().slices) {
      if (row_of_part < slice.part.first_row || row_of_part >= slice.part.first_row + slice.part.rows) continue;
      const uint8_t* const tile = slice.tiles(0, row_of_part);
      part.product.kernels()->decode_row(part.product.layout(), tile, row_of_part % kTileRows, out);
      const float multiplier = slice.multiplier(0);
      std::for_each_n(out, inputs(), [multiplier](float& weight) { weight *= multiplier; });
      return;
    }
  }
  throw std::out_of_range("an embedding of " + std::to_string(outputs_) + " tokens has no token " +
                          std::to_string(row));
}

}  // namespace moe
