// The table of instructions. The files in instructions/ fill it, and executable.cpp has branches and barriers.
#pragma once

#include <functional>
#include <utility>

#include "warp.h"

namespace ptx {

// Runs a statement in the active lanes of a warp.
using Action = std::function<void(Warp&, Mask active)>;
// Returns a statement's action, or throws a Fault for a form that it lacks. The statement outlasts the action.
using Decoder = std::function<Action(const Statement&)>;

class InstructionSet {
 public:
  // Adds a decoder under a whole name, such as `cp.async.commit_group`, or under an opcode, such as `ld`. One that
  // takes an opcode must refuse the modifiers that it does not know, with `allow_only`.
  void add(const std::string& name, Decoder decoder);

  // Returns the action of the decoder with the statement's whole name, or else with its opcode.
  Action decode(const Statement& statement) const;

 private:
  std::map<std::string, Decoder> decoders_;
};

const InstructionSet& instruction_set();

void add_async_copies(InstructionSet& set);
void add_floats(InstructionSet& set);
void add_integers(InstructionSet& set);
void add_loads_and_stores(InstructionSet& set);
void add_matrices(InstructionSet& set);
void add_moves(InstructionSet& set);
void add_shuffles(InstructionSet& set);

// Throws a Fault if the statement has any other modifier, so that none is silently ignored.
void allow_only(const Statement& statement, std::initializer_list<std::string_view> modifiers);

// Returns the bits that a GPU gives a value. Its arithmetic has one NaN, where a CPU's keeps an operand's payload.
template <class T>
uint64_t result_bits(T value) {
  if constexpr (std::is_same_v<T, float>) {
    return value == value ? std::bit_cast<uint32_t>(value) : 0x7fffffff;
  } else {
    return uint64_t(value);
  }
}

// Computes both planes of a result for all 32 lanes, from the planes of its operands.
using PlaneFunction = void (*)(const uint32_t* const* operands, uint32_t* result);

Decoder decoder_of(PlaneFunction function, size_t operands);

template <class Function, class... Operands, size_t... kIndices>
void compute_planes(const uint32_t* const* operands, uint32_t* __restrict result, std::index_sequence<kIndices...>) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const uint64_t bits = result_bits(Function{}(value_in<Operands>(operands[kIndices], lane)...));
    result[lane] = bits;
    result[kLanes + lane] = bits >> 32;
  }
}

template <class Function, class Result, class... Operands>
Decoder decoder_of(Result (Function::*)(Operands...) const) {
  const PlaneFunction function = [](const uint32_t* const* operands, uint32_t* result) {
    compute_planes<Function, Operands...>(operands, result, std::index_sequence_for<Operands...>{});
  };
  return decoder_of(function, sizeof...(Operands));
}

// Returns the decoder of an instruction in which each lane sets its first operand to a function of the others.
// That is a lambda with no captures, whose parameters give the operands' types. It is called for inactive lanes too,
// whose results are dropped, so it must take any values.
template <class Function>
Decoder lanewise(Function) {
  return decoder_of(&Function::operator());
}

}  // namespace ptx
