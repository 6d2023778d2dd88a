// Instructions that copy bits between a lane's registers: mov and selp.
#include "../instruction_set.h"

namespace ptx {
namespace {

// mov whole, {low, high}
Action pack(Register whole, const std::vector<Register>& parts, int part_bits) {
  const uint64_t ones = (uint64_t{1} << part_bits) - 1;
  return [=](Warp& warp, Mask active) {
    for (const int lane : LanesIn(active)) {
      uint64_t bits = 0;
      for (size_t index = 0; index < parts.size(); ++index) {
        bits |= (warp.bits(parts[index], lane) & ones) << part_bits * index;
      }
      warp.set(whole, lane, bits);
    }
  };
}

// mov {low, high}, whole
Action unpack(const std::vector<Register>& parts, Register whole, int part_bits) {
  const uint64_t ones = (uint64_t{1} << part_bits) - 1;
  return [=](Warp& warp, Mask active) {
    for (const int lane : LanesIn(active)) {
      const uint64_t bits = warp.bits(whole, lane);
      for (size_t index = 0; index < parts.size(); ++index) {
        warp.set(parts[index], lane, bits >> part_bits * index & ones);
      }
    }
  };
}

template <class Bits>
Action decode_move(const Statement& statement) {
  const Operand& to = statement.operands[0];
  const Operand& from = statement.operands[1];
  if (from.registers.size() > 1) return pack(to.only(), from.registers, 8 * sizeof(Bits) / from.registers.size());
  if (to.registers.size() > 1) return unpack(to.registers, from.only(), 8 * sizeof(Bits) / to.registers.size());
  return lanewise([](Bits value) { return value; })(statement);
}

template <class Bits>
void add_moves_of(InstructionSet& set, std::initializer_list<std::string> types) {
  for (const std::string& type : types) {
    set.add("mov" + type, decode_move<Bits>);
    set.add("selp" + type, lanewise([](Bits first, Bits second, bool is_first) { return is_first ? first : second; }));
  }
}

}  // namespace

void add_moves(InstructionSet& set) {
  add_moves_of<uint16_t>(set, {".b16", ".u16", ".s16"});
  add_moves_of<uint32_t>(set, {".b32", ".u32", ".s32", ".f32"});
  add_moves_of<uint64_t>(set, {".b64", ".u64", ".s64"});
  set.add("mov.pred", lanewise([](bool value) { return value; }));
}

}  // namespace ptx
