#include "instruction_set.h"

#include <cstring>

namespace ptx {

void InstructionSet::add(const std::string& name, Decoder decoder) { decoders_[name] = std::move(decoder); }

Action InstructionSet::decode(const Statement& statement) const {
  for (const std::string& key : {statement.name, statement.opcode}) {
    if (decoders_.contains(key)) return decoders_.at(key)(statement);
  }
  throw Fault("unsupported instruction");
}

const InstructionSet& instruction_set() {
  static const InstructionSet filled = [] {
    InstructionSet set;
    add_async_copies(set);
    add_floats(set);
    add_integers(set);
    add_loads_and_stores(set);
    add_matrices(set);
    add_moves(set);
    add_shuffles(set);
    return set;
  }();
  return filled;
}

void allow_only(const Statement& statement, std::initializer_list<std::string_view> modifiers) {
  for (const std::string& modifier : statement.modifiers) {
    if (std::ranges::find(modifiers, modifier) == modifiers.end()) throw Fault("unsupported modifier ." + modifier);
  }
}

Decoder decoder_of(PlaneFunction function, size_t operands) {
  return [=](const Statement& statement) -> Action {
    constexpr size_t kMostOperands = 4;
    if (statement.operands.size() != 1 + operands) throw Fault("unsupported number of operands");
    const Register to = statement.operands[0].only();
    std::array<int, kMostOperands> first_words{};
    for (size_t index = 0; index < operands; ++index) {
      first_words.at(index) = statement.operands[1 + index].only().first_word;
    }
    return [=](Warp& warp, Mask active) {
      const uint32_t* planes[kMostOperands];
      for (size_t index = 0; index < kMostOperands; ++index) planes[index] = &warp.words[first_words[index]];
      uint32_t result[2 * kLanes];
      function(planes, result);
      if (active != kAllLanes) {
        for (const int lane : LanesIn(active)) warp.set(to, lane, value_in<uint64_t>(result, lane));
      } else if (to.is_wide) {
        std::memcpy(&warp.words[to.first_word], result, sizeof result);
      } else {
        std::memcpy(&warp.words[to.first_word], result, sizeof result / 2);
      }
    };
  };
}

}  // namespace ptx
