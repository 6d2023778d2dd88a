#pragma once

#include <set>

#include "instruction_set.h"

namespace ptx {

using Dimensions = std::array<uint32_t, 3>;

struct Launch {
  Dimensions grid;
  Dimensions block;
  size_t dynamic_shared_bytes;
  std::vector<uint8_t> parameters;

  uint32_t threads() const { return block[0] * block[1] * block[2]; }
};

// A kernel with its statements decoded. It runs blocks one by one, and in each the warps one by one, from barrier to
// barrier. A statement that could not be decoded faults only if it is reached.
class Executable {
 public:
  Executable(const Module& module, const Kernel& kernel);

  const Module& module() const { return module_; }
  const Kernel& kernel() const { return kernel_; }
  std::string demangled_name() const;

  void run(Launch launch);

  // Returns the lines of source that have run since the last call, each as `file:line`.
  std::set<std::string> take_lines_run();

 private:
  enum class Kind {
    kPlain,
    kBranch,
    kExit,
    kBarrier,
    kWholeWarp,   // all 32 lanes run it together, as with mma
    kNamedLanes,  // the lanes in its last operand run it together, as with shfl
  };

  struct Instruction {
    Kind kind = Kind::kPlain;
    Action action;
    int target = 0;  // of a branch
    bool has_run = false;
  };

  // Lanes of a warp that are at the same statement.
  struct Path {
    int next;
    Mask lanes;
    bool is_waiting = false;  // for other lanes to get there
  };

  struct RunningWarp : Warp {
    std::vector<Path> paths;
    Mask living = 0;
  };

  Instruction decode(const Statement& statement) const;
  void prepare_warps(Launch& launch, std::vector<RunningWarp>& warps) const;
  void run_block(const Launch& launch, const Dimensions& block, std::vector<RunningWarp>& warps);
  uint64_t special_value(std::string_view name, const Launch& launch, const Dimensions& block, int thread) const;
  void run_until_barrier(RunningWarp& warp);
  bool step(RunningWarp& warp, Path& path);
  bool has_its_lanes(const RunningWarp& warp, int index, Mask active) const;
  static void merge_paths(std::vector<Path>& paths);
  static void end_lanes(RunningWarp& warp, Path& path, Mask lanes);
  void pass_barrier(std::vector<RunningWarp>& warps) const;
  std::string line_of(int index) const;
  Fault fault_at(int index, const std::string& problem) const;

  const Module& module_;
  const Kernel& kernel_;
  std::vector<Instruction> instructions_;
};

}  // namespace ptx
