// The pool, its seats, the slicing of experts and the trials, on made-up machines. Prints what is wrong, if anything.
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <numeric>
#include <random>
#include <set>
#include <stdexcept>

#include "cpu/experts/forward.h"

using namespace moe;

#define CHECK(condition) ((condition) ? void() : fail(#condition))

[[noreturn]] void fail(const char* condition) {
  std::fprintf(stderr, "not true: %s\n", condition);
  std::_Exit(1);
}

// Nodes are numbered 0, 2, 4 and so on. Each core has one CPU, of the same number.
Topology machine(const std::vector<int>& cores_by_node, int cores_of_cache = 8) {
  std::vector<int> node_of_core;
  for (size_t node = 0; node < cores_by_node.size(); ++node)
    node_of_core.insert(node_of_core.end(), cores_by_node[node], 2 * node);
  std::vector<int> core_of_cpu(node_of_core.size());
  std::iota(core_of_cpu.begin(), core_of_cpu.end(), 0);
  std::vector<int> cache_of_core;
  for (const int core : core_of_cpu) cache_of_core.push_back(core / cores_of_cache);
  return {core_of_cpu, node_of_core, cache_of_core};
}

bool belongs(int thread, const Share& share) {
  return thread >= share.first_thread && thread < share.first_thread + share.threads;
}

// The counts are plain integers, so a sanitizer sees any task that is not ordered with its job.
void every_task_runs_once_and_workers_stay_on_their_node(Pool& pool, int threads) {
  const ThreadGroup thread_group = pool.topology().thread_group(threads);
  const std::thread::id caller = std::this_thread::get_id();
  CHECK(thread_group.threads == threads);
  std::vector<std::atomic<bool>> busy(threads);
  for (const int tasks : {0, 1, 2, 7, 9, 200, 1001, 3}) {
    std::vector<int> runs(tasks * thread_group.shares.size());
    const auto work = [&](int task, int thread) {
      CHECK(!busy.at(thread).exchange(true, std::memory_order_relaxed));
      ++runs.at(task);
      if (task % 5 == 0) std::this_thread::yield();
      busy[thread].store(false, std::memory_order_relaxed);
    };
    pool.run(thread_group, runs.size(), work);
    pool.run_on_nodes(
        thread_group, [&](int share) { return share == 1 ? 0 : tasks; },
        [&](int share, int task, int thread) {
          CHECK(belongs(thread, thread_group.shares[share]) || std::this_thread::get_id() == caller);
          work(share * tasks + task, thread);
        });
    for (size_t task = 0; task < runs.size(); ++task) CHECK(runs[task] == (task / tasks == 1 ? 1 : 2));
  }
}

// Each task waits for all the others, so this ends only if every sleeper is woken.
void every_thread_can_work_at_once(Pool& pool, int threads) {
  for (int round = 0; round < 3; ++round) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20 * round));
    std::atomic<int> arrived{0};
    pool.run(pool.topology().thread_group(threads), threads, [&](int, int) {
      for (++arrived; arrived < threads;) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    });
  }
}

void a_workers_error_reaches_the_caller(Pool& pool) {
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<bool> thrown{false};
  try {
    pool.run(pool.topology().thread_group(2), 2, [&](int, int) {
      if (std::this_thread::get_id() == caller) return thrown.wait(false);  // leaves the other task to the worker
      thrown = true;
      thrown.notify_all();
      throw std::range_error("from a worker");
    });
  } catch (const std::range_error&) {
    return;
  }
  fail("the error was rethrown");
}

// Kernels that only note what they are asked to do.
struct Reading {
  const uint8_t *tiles, *scratch;
  int tile_count;
  std::thread::id thread;
};
constexpr int kTileBytes = 64;
std::vector<Reading> readings;
std::mutex readings_mutex;

const CodecKernels noting_codec{
    .step_columns = 32,
    .encoded_step_bytes = 32,
    .scratch_bytes = 64,
    .encoding_is_lossy = false,
    .output_factor = 1,
    .tile_bytes = [](const Layout&) { return size_t{kTileBytes}; },
    .pack_tile = nullptr,
    .encode = [](float*, int, uint8_t*, bool) {},
    .encode_refined = nullptr,
    .multiply =
        [](const Product& product) {
          const std::lock_guard lock(readings_mutex);
          readings.push_back({product.tiles, product.scratch, product.tile_count, std::this_thread::get_id()});
        },
    .decode_row = nullptr,
};

constexpr int kExperts = 8;

// A slice for each share, with the rows that fall to its threads.
struct SlicedExperts {
  PackedExperts experts;
  std::vector<PackedSlice> slices;
  std::vector<Pages> banks;

  SlicedExperts(const ThreadGroup& thread_group, int width, int intermediate) {
    const Layout up{intermediate, width, 32, Dtype::kF32, nullptr}, down{width, intermediate, 32, Dtype::kF32, nullptr};
    experts = {nullptr, 0, kExperts, {up, up, down}};

    const int threads = thread_group.threads;
    for (const Share& share : thread_group.shares) {
      PackedSlice& slice = slices.emplace_back();
      for (const Role role : {kGate, kUp, kDown}) {
        const auto rows_before = [&](int thread) {
          return (experts.layouts[role].rows / kStepColumns * thread + threads / 2) / threads * kStepColumns;
        };
        const int first = rows_before(share.first_thread),
                  rows = rows_before(share.first_thread + share.threads) - first;
        const size_t end = slice.expert_bytes + rows / kTileRows * kTileBytes;
        slice.parts[role] = {first, rows, false, kTileBytes, slice.expert_bytes, end, end};
        slice.expert_bytes = end + 64;
      }
      slice.bank = banks.emplace_back(kExperts * slice.expert_bytes).data();
    }
    experts.first_slice = slices.data();
    experts.slice_count = slices.size();
  }
};

void workers_read_only_their_own_slice(Pool& pool, int threads, int width, int intermediate) {
  TierKernels tier{};
  tier.to_floats = [](const uint8_t*, Dtype, int64_t, int, float*) {};
  tier.from_floats = [](const float*, int, Dtype, uint8_t*) {};
  tier.activate = [](const Activation&, const Projected&, const Projected&, int, float*) {};
  tier.accumulate = [](const Projected&, float, int, float*) {};
  const ThreadGroup thread_group = pool.topology().thread_group(threads);
  const std::vector<Share>& shares = thread_group.shares;
  const SlicedExperts sliced(thread_group, width, intermediate);
  const auto& [experts, slices, banks] = sliced;
  const Layer layer({&tier, {&noting_codec, &noting_codec, &noting_codec}, experts, {}, threads}, pool.topology());

  const int32_t ids[kExperts] = {0, 1, 2, 3, 4, 5, 6, 7};
  std::vector<uint8_t> x(4 * width);
  const Matrix floats{x.data(), Dtype::kF32, 0, 1}, routes{reinterpret_cast<const uint8_t*>(ids), Dtype::kI32, 0, 1};
  Workspace workspace;
  readings.clear();
  forward(layer, {floats, routes, floats, x.data(), 1, kExperts}, pool, workspace);

  const uint8_t* first_scratch = workspace.passes[0].scratch.by_thread.at_least(0);
  const size_t scratch_stride = workspace.passes[0].scratch.by_thread.size() / threads / 4096 * 4096;
  std::multiset<const uint8_t*> tiles;
  for (const Reading& reading : readings) {
    for (int tile = 0; tile < reading.tile_count; ++tile) tiles.insert(reading.tiles + tile * kTileBytes);
    for (size_t share = 0; share < shares.size() && reading.thread != std::this_thread::get_id(); ++share) {
      const Pages& bank = banks[share];
      CHECK(belongs((reading.scratch - first_scratch) / scratch_stride, shares[share]) ==
            (reading.tiles >= bank.data() && reading.tiles < bank.data() + bank.size()));
    }
  }
  CHECK(int(tiles.size()) == kExperts * (2 * intermediate + width) / kTileRows);
  CHECK(std::set(tiles.begin(), tiles.end()).size() == tiles.size());
  // Gate and up are one task. Each of the two phases must have work for nearly every thread.
  CHECK(int(readings.size()) >= 3 * std::min(threads, kExperts * intermediate / kStepColumns));
}

// The tiles of the busiest thread in a phase of one token, if all are as fast and each takes a task when it is free.
int most_tiles(const Layer& layer, Role role, int routes) {
  const Cut cut = layer.cut(role, routes, 1);
  const int parts = layer.parts_of_strip(role, cut);
  int most = 0;
  for (size_t share = 0; share < layer.division().thread_group().shares.size(); ++share) {
    std::vector<int> tiles(layer.division().thread_group().shares[share].threads);
    for (int route = 0; route < routes; ++route) {
      for (const Strip& strip : layer.division().strips(role, cut, share)) {
        for (int part = 0; part < parts; ++part)
          *std::ranges::min_element(tiles) += strip.rows / kTileRows * (role == kUp ? 2 : 1) / parts;
      }
    }
    most = std::max(most, std::ranges::max(tiles));
  }
  return most;
}

// On the shapes of Qwen3-30B, Kimi-K2 and gpt-oss. A node's slice is whole steps, which may cost one tile more.
void no_thread_has_much_more_than_the_mean(int nodes, int threads) {
  const Topology topology = machine(std::vector(nodes, threads / nodes));
  for (const auto& [width, intermediate, top_k] : {std::array{2048, 768, 8}, {7168, 2048, 8}, {2880, 2880, 4}}) {
    const SlicedExperts sliced(topology.thread_group(threads), width, intermediate);
    const Layer layer({nullptr, {&noting_codec, &noting_codec, &noting_codec}, sliced.experts, {}, threads}, topology);
    for (const int routes : {1, 2, top_k}) {
      for (const Role role : {kUp, kDown}) {
        const double mean = double(routes) * (role == kUp ? 2 * intermediate : width) / kTileRows / threads;
        const bool has_uneven_slices = layer.layout(role).rows / kStepColumns % nodes;
        CHECK(most_tiles(layer, role, routes) <= std::max(1.15 * mean, std::ceil(mean) + has_uneven_slices));
      }
    }
  }
}

// The machine slows down meanwhile, calls differ in size, and some of the fastest way's are held up.
void each_trial_finds_the_fastest_way_of_reading_ahead() {
  ReadAheadTrial trial;
  for (const ReadAhead fastest :
       {ReadAhead::kIntoL2, ReadAhead::kByHardware, ReadAhead::kSideBySide, ReadAhead::kIntoL1}) {
    for (int call = 0; call < ReadAheadTrial::kPeriod; ++call) {
      const bool is_fastest = trial.next() == fastest;
      CHECK(is_fastest || call < ReadAheadTrial::kCalls);
      const int64_t bytes = 1 + call % 3, cost = !is_fastest ? 1200 : call % 7 ? 1000 : 50000;
      trial.note(bytes, bytes * (cost + 5 * call));
    }
  }
}

// The CPUs that each thread of a group is pinned to.
std::vector<std::vector<int>> cpus_of_threads(const Topology& topology, int threads) {
  std::vector<std::vector<int>> masks;
  for (const Share& share : topology.thread_group(threads).shares) {
    const std::vector<int> seat_of_core = topology.seat_of_cores(share.node, share.threads);
    for (int seat = 0; seat < share.threads; ++seat) masks.push_back(topology.cpus(share.node, seat_of_core, seat));
  }
  return masks;
}

void seats_share_no_core_and_are_spread_over_the_caches(int nodes, int caches_of_node, int cores_of_cache) {
  const Topology topology = machine(std::vector(nodes, caches_of_node * cores_of_cache), cores_of_cache);
  const int caches = nodes * caches_of_node;
  for (int threads = nodes; threads <= topology.cores(); ++threads) {
    std::vector<int> seats_on_core(topology.cores());
    std::vector<int> seats_on_cache(caches);
    for (const std::vector<int>& cpus : cpus_of_threads(topology, threads)) {
      std::set<int> own_caches;
      for (const int cpu : cpus) {
        ++seats_on_core[cpu];
        own_caches.insert(cpu / cores_of_cache);
      }
      for (const int cache : own_caches) ++seats_on_cache[cache];
      CHECK(topology.node_of(cpus.at(0)) == topology.node_of(cpus.back()));
      CHECK(own_caches.size() == 1 || threads < caches);
      // So a second server with as many threads finds a core beside each of the first's.
      CHECK(cpus.size() >= 2 || threads > topology.cores() / 2);
    }
    CHECK(std::ranges::count(seats_on_core, 1) == topology.cores());
    CHECK(std::ranges::max(seats_on_cache) - std::ranges::min(seats_on_cache) <= 1);
  }
  for (const std::vector<int>& cpus : cpus_of_threads(topology, topology.cores() + nodes))
    CHECK(int(cpus.size()) == topology.cores() / nodes);
}

// On a desktop whose first 8 of 24 cores are fast.
void every_fast_core_is_in_a_seat_of_its_own() {
  for (int threads = 2; threads <= 24; ++threads) {
    const auto masks = cpus_of_threads(machine({24}, 24), threads);
    CHECK(std::ranges::count_if(masks, [](const auto& cpus) { return cpus.at(0) < 8; }) == std::min(threads, 8));
  }
}

// Returns which thread took each range. Each task waits for all the others, so each needs a thread of its own.
std::vector<std::thread::id> threads_of_ranges(Pool& pool, const ThreadGroup& thread_group, Pool::Limit limit) {
  const int working = limit.working_threads(thread_group);
  std::vector<std::thread::id> ids(thread_group.threads);
  std::atomic<int> arrived{0};
  pool.set_limit(limit);
  pool.run(thread_group, working, [&](int, int thread) {
    ids.at(thread) = std::this_thread::get_id();
    for (++arrived; arrived < working;) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  });
  pool.set_limit({});
  return ids;
}

// Four caches of 8 cores. None of its CPUs is real, so the caller has the first seat.
void a_limit_leaves_as_many_threads_on_each_cache() {
  std::vector<int> core_of_cpu(2000, Topology::kNone);
  for (int core = 0; core < 32; ++core) core_of_cpu.push_back(core);
  Pool pool;
  pool.set_topology({core_of_cpu, std::vector(32, 0)});
  const ThreadGroup thread_group = pool.topology().thread_group(32);
  const std::vector<std::thread::id> by_seat = threads_of_ranges(pool, thread_group, {});
  for (const int eighths : ThreadTrial::kEighths) {
    const std::vector<std::thread::id> working = threads_of_ranges(pool, thread_group, {.eighths = eighths});
    int on_cache[4] = {};
    for (int seat = 0; seat < 32; ++seat) on_cache[seat / 8] += std::ranges::count(working, by_seat[seat]);
    CHECK(std::ranges::count(on_cache, eighths) == 4);
  }
}

// A made-up server, with layers that differ in size and speed, on a machine whose speed drifts.
struct Server {
  std::map<int, double> slowdown_by_eighths;
  double noise;  // the standard deviation of the logarithm of a step's time
  ThreadTrial trial{};
  std::mt19937 random{1};
  int step = 0;
  int last_eighths = 8;

  // Returns the mean slowdown of these steps, which includes that of the contests.
  double run(int steps) {
    static const char layers[6] = {};
    double total = 0;
    for (const int end = step + steps; step < end; ++step) {
      double others = std::exp(noise * std::normal_distribution()(random)) * (1.5 + std::sin(step / 300.0));
      if (step % ReadAheadTrial::kPeriod < ReadAheadTrial::kCalls && step % 4 == 1) others *= 1.2;
      if (random() % 50 == 0) others *= 30;
      for (int layer = 0; layer < 6; ++layer) {
        const int eighths = trial.begin_call(&layers[layer]);
        const double waking = eighths > std::exchange(last_eighths, eighths) ? 5e6 : 0;
        const int64_t bytes = (layer + 1) << 20;
        trial.note(bytes, bytes * (1 + layer % 3) * slowdown_by_eighths.at(eighths) * others + waking);
        total += slowdown_by_eighths.at(eighths);
      }
    }
    return total / steps / 6;
  }
};

void the_trial_of_threads_follows_the_machine_and_noise_misleads_it_little() {
  const std::map<int, double> needs_all{{8, 1}, {6, 8 / 6.0}, {4, 2}, {3, 8 / 3.0}, {2, 4}};
  const std::map<int, double> best_with_half{{8, 1.25}, {6, 1.12}, {4, 1}, {3, 1.2}, {2, 1.8}};
  const std::map<int, double> best_with_a_quarter{{8, 1.8}, {6, 1.5}, {4, 1.3}, {3, 1.15}, {2, 1}};
  Server server{best_with_half, 0.02};
  server.run(3000);
  CHECK(server.trial.chosen() == 4 && server.run(20000) < 1.02);
  server.slowdown_by_eighths = best_with_a_quarter;
  server.run(3000);
  CHECK(server.trial.chosen() == 2);
  server.slowdown_by_eighths = needs_all;
  server.run(ThreadTrial::kStepsOfRest);
  CHECK(server.trial.chosen() == 8 && server.run(20000) < 1.005);
  for (const double noise : {0.1, 0.3, 1.0}) {
    CHECK((Server{needs_all, noise}.run(50000)) < 1.01);
    CHECK((Server{best_with_half, noise}.run(50000)) < 1.25);  // which all threads would give
  }
}

// Its calls take the longer the more threads they have.
void only_decoding_batches_of_a_tuned_group_get_fewer_threads() {
  Pool pool;
  pool.set_topology(machine({16}));
  const ThreadGroup tuned = pool.topology().thread_group(16);
  const ThreadGroup fixed = pool.topology().thread_group(12);
  pool.tune(16);
  CHECK(pool.trial(fixed, 1) == nullptr);
  ThreadTrial& trial = *pool.trial(tuned, 1);
  for (int call = 0; call < 1000; ++call) trial.note(1, trial.begin_call(&tuned) * 10'000'000);
  const auto threads_of_call = [&](const ThreadGroup& thread_group, int tokens, int idle) {
    const LayerCall call(pool, thread_group, tokens, idle);
    return pool.limit().working_threads(thread_group);
  };
  CHECK(trial.chosen() == 2 && threads_of_call(tuned, 1, 1) <= 6 && LayerCall::decoding_threads == 4);
  CHECK(pool.limit().working_threads(tuned) == 16);  // once the call has ended
  CHECK(threads_of_call(tuned, kReproducibleTokens + 1, 1) == 16);
  CHECK(threads_of_call(tuned, kReproducibleTokens, 1) == 15);  // larger batches have a trial of their own
  CHECK(threads_of_call(fixed, 1, 0) == 12);
}

int main() {
  the_trial_of_threads_follows_the_machine_and_noise_misleads_it_little();
  only_decoding_batches_of_a_tuned_group_get_fewer_threads();
  for (const auto& [nodes, caches, cores] : {std::array{1, 2, 6}, {2, 12, 8}, {8, 2, 4}, {2, 1, 28}})
    seats_share_no_core_and_are_spread_over_the_caches(nodes, caches, cores);
  every_fast_core_is_in_a_seat_of_its_own();
  a_limit_leaves_as_many_threads_on_each_cache();
  each_trial_finds_the_fastest_way_of_reading_ahead();
  for (const int nodes : {1, 2, 3, 4, 6, 8}) {
    for (int threads = round_up(16, nodes); threads <= 192; threads += nodes)
      no_thread_has_much_more_than_the_mean(nodes, threads);
  }
  for (const std::vector<int>& cores_by_node : {std::vector{4}, {1, 1}, {3, 9, 1}, std::vector(8, 25)}) {
    Pool pool;
    pool.set_topology(machine(cores_by_node));
    const int cores = pool.topology().cores();
    CHECK(pool.topology().thread_group(cores).shares.size() == cores_by_node.size());
    for (const int threads : {cores, 1, 7, cores + 3, cores}) {
      every_task_runs_once_and_workers_stay_on_their_node(pool, threads);
      workers_read_only_their_own_slice(pool, threads, 2048, 768);
      workers_read_only_their_own_slice(pool, threads, 7168, 2560 + 32);
    }
    for (const Pool::Limit limit : {Pool::Limit{8, 1}, {6, 0}, {3, 2}}) {
      pool.set_limit(limit);
      every_task_runs_once_and_workers_stay_on_their_node(pool, cores);
    }
    pool.set_limit({});
    every_thread_can_work_at_once(pool, cores);
    if (cores <= 4)
      pool.stay_awake(pool.topology().thread_group(cores), std::chrono::hours(1));  // and yet the pool must end
    a_workers_error_reaches_the_caller(pool);
    every_task_runs_once_and_workers_stay_on_their_node(pool, cores);
  }
}
