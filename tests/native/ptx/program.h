// A module of PTX, parsed.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "fault.h"

namespace ptx {

inline constexpr int kLanes = 32;
inline constexpr uint32_t kSharedStart = 1024;  // the first address of shared memory, so that null is out of bounds
inline constexpr char kDynamicShared[] = "dynamic shared memory";  // the special register that holds its address

// A place among a warp's words. A register is a plane of 32 words, one for each lane, and one of 64 bits has a second
// plane for its upper half. Constants and special registers have planes too. The default is the sink, written `_`.
struct Register {
  int first_word = 0;
  bool is_wide = false;
};

struct Operand {
  std::vector<Register> registers;  // several in {a, b} and in a|b
  int64_t offset = 0;               // of an address, as in [a+4]
  bool is_negated = false;
  std::string label;

  // Returns its register, if it is a plain one or an address.
  Register only() const {
    if (registers.size() != 1 || is_negated) throw Fault("unsupported operand");
    return registers[0];
  }
};

// A line of CUDA source, which nvcc records with -lineinfo.
struct SourceLine {
  int file = 0;
  int line = 0;
};

struct Statement {
  std::string name;                    // such as ld.global.v4.u32
  std::string opcode;                  // ld
  std::vector<std::string> modifiers;  // global, v4 and u32
  std::vector<Operand> operands;
  std::optional<Operand> guard;
  SourceLine source;

  bool has(std::string_view modifier) const { return std::ranges::find(modifiers, modifier) != modifiers.end(); }
};

struct Parameter {
  size_t offset;
  size_t bytes;
};

struct Kernel {
  std::string name;
  std::vector<Parameter> parameters;
  std::vector<Statement> statements;
  std::map<std::string, int> labels;  // the index of the statement that follows each
  std::map<uint64_t, Register> constants;
  std::map<std::string, Register> special_registers;
  size_t parameter_bytes = 0;
  size_t shared_bytes = 0;  // of its static shared memory
  size_t local_bytes = 0;   // of each thread's stack
  int words = kLanes;       // of all a warp's registers, the sink first
  uint32_t max_threads = 1024;
};

struct Module {
  int architecture = 0;
  std::map<std::string, Kernel> kernels;
  std::map<int, std::string> files;  // by number, without their folders
};

Module parse(std::string_view text);

}  // namespace ptx
