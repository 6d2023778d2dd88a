#include "executable.h"

#include <cxxabi.h>

#include "disorder.h"

namespace ptx {
namespace {

constexpr int kMostSteps = 20'000'000;  // of a warp between two barriers, beyond which a loop counts as endless
constexpr size_t kMostLettersOfName = 160;

// Returns the coordinates of the block or thread with that number, where x varies fastest.
Dimensions coordinates_of(uint64_t number, const Dimensions& sizes) {
  return {uint32_t(number % sizes[0]), uint32_t(number / sizes[0] % sizes[1]), uint32_t(number / sizes[0] / sizes[1])};
}

// Whether it is __syncthreads_or, whose operands are the result, the barrier's number and the vote.
bool is_voting_barrier(const Statement& statement) {
  const bool has_the_name = statement.name == "bar.red.or.pred" || statement.name == "barrier.cta.red.or.aligned.pred";
  return has_the_name && statement.operands.size() == 3;
}

bool is_barrier(const Statement& statement) {
  return (statement.name == "bar.sync" && statement.operands.size() == 1) || is_voting_barrier(statement);
}

}  // namespace

Executable::Executable(const Module& module, const Kernel& kernel) : module_(module), kernel_(kernel) {
  for (const Statement& statement : kernel.statements) instructions_.push_back(decode(statement));
}

Executable::Instruction Executable::decode(const Statement& statement) const {
  if (statement.opcode == "bra") {
    return {.kind = Kind::kBranch, .target = kernel_.labels.at(statement.operands[0].label)};
  }
  if (statement.opcode == "ret") return {.kind = Kind::kExit};
  if (is_barrier(statement)) return {.kind = Kind::kBarrier};
  try {
    const Action action = instruction_set().decode(statement);
    if (statement.has("aligned")) return {Kind::kWholeWarp, action};
    if (statement.has("sync")) return {Kind::kNamedLanes, action};
    return {Kind::kPlain, action};
  } catch (const Fault& fault) {
    return {Kind::kPlain, [fault](Warp&, Mask) { throw fault; }};
  }
}

void Executable::run(Launch launch) {
  static auto& warps = *new std::vector<RunningWarp>;  // kept between launches, since fresh pages are slow
  prepare_warps(launch, warps);
  const uint64_t blocks = uint64_t{launch.grid[0]} * launch.grid[1] * launch.grid[2];
  for (uint64_t turn = 0; turn < blocks; ++turn) {
    run_block(launch, coordinates_of(in_turn(turn, blocks), launch.grid), warps);
  }
}

void Executable::prepare_warps(Launch& launch, std::vector<RunningWarp>& warps) const {
  warps.resize((launch.threads() + kLanes - 1) / kLanes);
  for (size_t turn = 0; turn < warps.size(); ++turn) {
    RunningWarp& warp = warps[turn];
    warp.first_thread = kLanes * in_turn(turn, warps.size());
    warp.parameters = launch.parameters;
    warp.words.resize(kernel_.words);
    spoil(warp.words.data(), warp.words.size() * sizeof(uint32_t));
    for (const auto& [value, constant] : kernel_.constants) {
      for (int lane = 0; lane < kLanes; ++lane) warp.set(constant, lane, value);
    }
    for (Thread& thread : warp.threads) {
      thread = {.stack = std::vector<uint8_t>(kernel_.local_bytes)};
      spoil(thread.stack.data(), thread.stack.size());
    }
  }
}

void Executable::run_block(const Launch& launch, const Dimensions& block, std::vector<RunningWarp>& warps) {
  SharedMemory shared(kernel_.shared_bytes + launch.dynamic_shared_bytes);
  for (RunningWarp& warp : warps) {
    const int lanes = std::min<int>(launch.threads() - warp.first_thread, kLanes);
    warp.living = kAllLanes >> (kLanes - lanes);
    warp.paths = {{0, warp.living}};
    warp.shared = &shared;
    for (const auto& [name, special] : kernel_.special_registers) {
      for (int lane = 0; lane < lanes; ++lane) {
        warp.set(special, lane, special_value(name, launch, block, warp.first_thread + lane));
      }
    }
  }
  while (std::ranges::any_of(warps, &RunningWarp::living)) {
    for (RunningWarp& warp : warps) run_until_barrier(warp);
    pass_barrier(warps);
    shared.pass_barrier();
  }
}

uint64_t Executable::special_value(std::string_view name, const Launch& launch, const Dimensions& block,
                                   int thread) const {
  const int axis = name.back() - 'x';
  if (name.starts_with("%tid.")) return coordinates_of(thread, launch.block)[axis];
  if (name.starts_with("%ntid.")) return launch.block[axis];
  if (name.starts_with("%ctaid.")) return block[axis];
  if (name.starts_with("%nctaid.")) return launch.grid[axis];
  if (name == kDynamicShared) return kSharedStart + kernel_.shared_bytes;
  throw Fault("unsupported name " + std::string(name));
}

// Of a warp's paths the earliest runs, so that they meet again as soon as they can.
void Executable::run_until_barrier(RunningWarp& warp) {
  for (int steps = 0; warp.living != 0; ++steps) {
    if (warp.paths.size() > 1) merge_paths(warp.paths);
    const auto path = std::ranges::find(warp.paths, false, &Path::is_waiting);
    if (path == warp.paths.end()) {
      throw fault_at(warp.paths[0].next, "a warp's lanes wait for each other in different places");
    }
    const int index = path->next;
    if (steps == kMostSteps) throw fault_at(index, "a loop does not end");
    try {
      if (!step(warp, *path)) return;
    } catch (const Fault& fault) {
      throw fault_at(index, fault.what() + (", in warp " + std::to_string(warp.first_thread / kLanes)));
    }
  }
}

// Runs a path's next statement, or has it wait for other lanes. Returns false once the warp is at a barrier.
bool Executable::step(RunningWarp& warp, Path& path) {
  Instruction& instruction = instructions_.at(path.next);
  const std::optional<Operand>& guard = kernel_.statements[path.next].guard;
  const Mask active = guard ? path.lanes & warp.where(*guard) : path.lanes;
  if (active == 0) {
    ++path.next;
    return true;
  }
  if (!has_its_lanes(warp, path.next, active)) {
    path.is_waiting = true;
    return true;
  }
  instruction.has_run = true;
  if (instruction.kind == Kind::kBarrier) return false;
  ++path.next;
  if (instruction.kind == Kind::kExit) {
    end_lanes(warp, path, active);
  } else if (instruction.kind != Kind::kBranch) {
    instruction.action(warp, active);
  } else if (active == path.lanes) {
    path.next = instruction.target;
  } else {
    path.lanes &= ~active;
    warp.paths.push_back({instruction.target, active});
  }
  return true;
}

// Whether every living lane that must take part in a statement is there.
bool Executable::has_its_lanes(const RunningWarp& warp, int index, Mask active) const {
  switch (instructions_[index].kind) {
    case Kind::kBarrier:
      return active == warp.living;
    case Kind::kWholeWarp:
      if (warp.living != kAllLanes) throw Fault("lanes of the warp have exited");
      return active == kAllLanes;
    case Kind::kNamedLanes: {
      const Mask named = warp.get<Mask>(kernel_.statements[index].operands.back().only(), std::countr_zero(active));
      if ((active & ~named) != 0) throw Fault("a lane takes part without being named");
      return active == (named & warp.living);
    }
    default:
      return true;
  }
}

// Sorts the paths by their next statement, and joins those that have met.
void Executable::merge_paths(std::vector<Path>& paths) {
  std::erase_if(paths, [](const Path& path) { return path.lanes == 0; });
  std::ranges::sort(paths, {}, &Path::next);
  for (size_t index = paths.size() - 1; index > 0; --index) {
    Path& earlier = paths[index - 1];
    if (earlier.next != paths[index].next) continue;
    earlier.lanes |= paths[index].lanes;
    earlier.is_waiting = false;
    paths.erase(paths.begin() + index);
  }
}

void Executable::end_lanes(RunningWarp& warp, Path& path, Mask lanes) {
  for (const int lane : LanesIn(lanes)) {
    if (!warp.threads[lane].copies.empty()) throw Fault("a thread exits before its copies have landed");
  }
  warp.living &= ~lanes;
  path.lanes &= ~lanes;
  for (Path& other : warp.paths) other.is_waiting = false;  // they may have waited for these lanes
}

void Executable::pass_barrier(std::vector<RunningWarp>& warps) const {
  const auto first = std::ranges::find_if(warps, &RunningWarp::living);
  if (first == warps.end()) return;
  const int index = first->paths[0].next;
  const Statement& barrier = kernel_.statements[index];
  bool has_vote = false;
  for (RunningWarp& warp : warps) {
    if (warp.living == 0) continue;
    if (warp.paths[0].next != index) throw fault_at(index, "warps are at different barriers");
    ++warp.paths[0].next;
    if (is_voting_barrier(barrier) && (warp.where(barrier.operands[2]) & warp.living) != 0) has_vote = true;
  }
  if (!is_voting_barrier(barrier)) return;
  for (RunningWarp& warp : warps) {
    for (const int lane : LanesIn(warp.living)) warp.set(barrier.operands[0].only(), lane, has_vote);
  }
}

std::set<std::string> Executable::take_lines_run() {
  std::set<std::string> lines;
  for (size_t index = 0; index < instructions_.size(); ++index) {
    if (std::exchange(instructions_[index].has_run, false)) lines.insert(line_of(index));
  }
  return lines;
}

std::string Executable::demangled_name() const {
  char* text = abi::__cxa_demangle(kernel_.name.c_str(), nullptr, nullptr, nullptr);
  const std::string name = text ? text : kernel_.name;
  std::free(text);
  return name;
}

std::string Executable::line_of(int index) const {
  const SourceLine source = kernel_.statements[index].source;
  const std::string file = module_.files.contains(source.file) ? module_.files.at(source.file) : "?";
  return file + ":" + std::to_string(source.line);
}

Fault Executable::fault_at(int index, const std::string& problem) const {
  return Fault(problem + ", at " + kernel_.statements[index].name + " (" + line_of(index) + ") of " +
               demangled_name().substr(0, kMostLettersOfName));
}

}  // namespace ptx
