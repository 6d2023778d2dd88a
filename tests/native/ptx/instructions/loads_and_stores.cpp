// Loads, stores and atomics in every space of memory, and the conversions of addresses between those.
#include <atomic>

#include "../instruction_set.h"
#include "../memory/global_memory.h"

namespace ptx {
namespace {

using Use = SharedMemory::Use;

// A generic address is one within a space, plus the start of that space's window. Global memory's starts at zero.
constexpr uint64_t kSharedWindow = uint64_t{1} << 56;
constexpr uint64_t kLocalWindow = uint64_t{2} << 56;
constexpr uint64_t kParameterWindow = uint64_t{3} << 56;
constexpr uint64_t kWithinWindow = kSharedWindow - 1;

uint64_t window_of(const Statement& statement) {
  if (statement.has("shared")) return kSharedWindow;
  if (statement.has("local")) return kLocalWindow;
  if (statement.has("param")) return kParameterWindow;
  return 0;
}

uint8_t* find_within(std::span<uint8_t> space, const char* name, uint64_t offset, size_t bytes) {
  if (offset + bytes > space.size()) throw Fault("out of bounds: offset " + std::to_string(offset) + " of " + name);
  return &space[offset];
}

// The bytes that a statement's address names in each lane.
class Place {
 public:
  Place(const Statement& statement, const Operand& address, size_t bytes, Use use)
      : address_(address),
        bytes_(bytes),
        use_(use),
        window_(window_of(statement)),
        is_global_(statement.has("global")) {}

  // Checks a lane's access, and returns where the host has its elements.
  template <class T>
  volatile T* in(Warp& warp, int lane) const {
    return reinterpret_cast<T*>(find(warp, lane));
  }

 private:
  uint8_t* find(Warp& warp, int lane) const {
    const uint64_t address = window_ + warp.address(address_, lane);
    const uint64_t offset = address & kWithinWindow;
    const uint64_t window = is_global_ ? 0 : address - offset;
    require_aligned(offset, bytes_);
    if (window == kSharedWindow) return warp.use_shared(offset, bytes_, lane, use_);
    if (window == kLocalWindow) return find_within(warp.threads[lane].stack, "a stack", offset, bytes_);
    if (window == kParameterWindow) return find_within(warp.parameters, "the parameters", offset, bytes_);
    return global_memory.find(address, bytes_);
  }

  const Operand& address_;
  const size_t bytes_;
  const Use use_;
  const uint64_t window_;
  const bool is_global_;
};

template <class T>
Action load(const Statement& statement) {
  const std::vector<Register>& registers = statement.operands[0].registers;
  const Place place(statement, statement.operands[1], sizeof(T) * registers.size(), Use::kRead);
  return [=](Warp& warp, Mask active) {
    for (const int lane : LanesIn(active)) {
      const volatile T* elements = place.in<T>(warp, lane);
      for (size_t index = 0; index < registers.size(); ++index) warp.set(registers[index], lane, elements[index]);
    }
  };
}

template <class T>
Action store(const Statement& statement) {
  const std::vector<Register>& registers = statement.operands[1].registers;
  const Place place(statement, statement.operands[0], sizeof(T) * registers.size(), Use::kWrite);
  return [=](Warp& warp, Mask active) {
    for (const int lane : LanesIn(active)) {
      volatile T* elements = place.in<T>(warp, lane);
      for (size_t index = 0; index < registers.size(); ++index) elements[index] = warp.get<T>(registers[index], lane);
    }
  };
}

template <class T>
Action load_or_store(const Statement& statement) {
  return statement.opcode == "ld" ? load<T>(statement) : store<T>(statement);
}

// A narrow signed number is extended to its register's width. Hints for the caches change no value.
Action decode_load_or_store(const Statement& statement) {
  allow_only(statement,
             {"global", "shared", "local", "param", "volatile", "nc",  "cv",  "wt",  "L2::128B", "v2",  "v4",  "b8",
              "u8",     "s8",     "b16",   "u16",   "s16",      "b32", "u32", "s32", "f32",      "b64", "u64", "s64"});
  const std::string& type = statement.modifiers.back();
  if (type == "s8") return load_or_store<int8_t>(statement);
  if (type == "s16") return load_or_store<int16_t>(statement);
  if (type == "s32") return load_or_store<int32_t>(statement);
  if (type.ends_with("8")) return load_or_store<uint8_t>(statement);
  if (type.ends_with("16")) return load_or_store<uint16_t>(statement);
  if (type.ends_with("32")) return load_or_store<uint32_t>(statement);
  return load_or_store<uint64_t>(statement);
}

// Lanes and warps take turns, so nothing can come between the read and the write.
template <class T>
Action atomic_add(const Statement& statement) {
  const Register old_value = statement.operands[0].only();
  const Place place(statement, statement.operands[1], sizeof(T), Use::kWrite);
  const Register addend = statement.operands[2].only();
  return [=](Warp& warp, Mask active) {
    for (const int lane : LanesIn(active)) {
      volatile T& target = *place.in<T>(warp, lane);
      const T before = target;
      target = before + warp.get<T>(addend, lane);
      warp.set(old_value, lane, before);
    }
  };
}

Action decode_atomic(const Statement& statement) {
  allow_only(statement, {"global", "add", "u32", "u64"});
  return statement.has("u64") ? atomic_add<uint64_t>(statement) : atomic_add<uint32_t>(statement);
}

// A GPU ignores a prefetch out of bounds. Here it faults, since it is a sign of wrong arithmetic.
Action decode_prefetch(const Statement& statement) {
  const Place place(statement, statement.operands[0], 1, Use::kRead);
  return [=](Warp& warp, Mask active) {
    for (const int lane : LanesIn(active)) place.in<uint8_t>(warp, lane);
  };
}

Action decode_fence(const Statement&) {
  return [](Warp&, Mask) { std::atomic_thread_fence(std::memory_order_seq_cst); };
}

template <uint64_t kWindow>
void add_address_conversions(InstructionSet& set, const std::string& space) {
  set.add("cvta" + space + ".u64", lanewise([](uint64_t address) { return address + kWindow; }));
  set.add("cvta.to" + space + ".u64", lanewise([](uint64_t address) { return address - kWindow; }));
}

}  // namespace

void add_loads_and_stores(InstructionSet& set) {
  set.add("ld", decode_load_or_store);
  set.add("st", decode_load_or_store);
  set.add("atom", decode_atomic);
  set.add("prefetch.global.L2", decode_prefetch);
  set.add("membar.sys", decode_fence);
  add_address_conversions<0>(set, ".global");
  add_address_conversions<kSharedWindow>(set, ".shared");
  add_address_conversions<kLocalWindow>(set, ".local");
  add_address_conversions<kParameterWindow>(set, ".param");
}

}  // namespace ptx
