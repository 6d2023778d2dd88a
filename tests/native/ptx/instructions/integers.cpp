// Arithmetic, comparisons, logic and conversions of integers and predicates.
#include "../instruction_set.h"

namespace ptx {
namespace {

template <class T>
constexpr uint32_t kBitsOf = 8 * sizeof(T);

// The type in which sums and products of T wrap, as they do on a GPU.
template <class T>
using Wrapping = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

// A type that holds any product of two T.
template <class T>
using Whole = std::conditional_t<sizeof(T) == 8, std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>,
                                 std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>>;

// Returns the decoder with a check added, that no active lane divides by zero. A GPU would give an undefined value.
template <class T>
Decoder with_divisor_checked(const Decoder& decoder) {
  return [=](const Statement& statement) -> Action {
    return [divide = decoder(statement), divisor = statement.operands[2].only()](Warp& warp, Mask active) {
      for (const int lane : LanesIn(active)) {
        if (warp.get<T>(divisor, lane) == 0) throw Fault("an integer is divided by zero");
      }
      divide(warp, active);
    };
  };
}

template <class T>
T shift_right(T value, uint32_t count) {
  if (count < kBitsOf<T>) return value >> count;
  return value < 0 ? -1 : 0;
}

// bfe: a field of a number. If that is signed, the field's top bit fills the rest.
template <class T>
T extract_field(T value, uint32_t first, uint32_t length) {
  if (length == 0) return 0;
  const uint32_t bits_above = kBitsOf<T> - std::min(length, kBitsOf<T>);
  const T at_top = Wrapping<T>(shift_right(value, first)) << bits_above;
  return at_top >> bits_above;
}

// bfi: `base`, with a field replaced by the low bits of `value`.
template <class T>
T insert_field(T value, T base, uint32_t first, uint32_t length) {
  if (first >= kBitsOf<T>) return base;
  const T ones = length >= kBitsOf<T> ? ~T{0} : (T{1} << length) - 1;
  return (base & ~(ones << first)) | (value & ones) << first;
}

// prmt: each nibble of `selectors` picks one of eight bytes. If its top bit is set, that byte's sign fills the
// result's.
uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result = 0;
  for (int place = 0; place < 4; ++place) {
    const uint32_t selector = selectors >> 4 * place;
    const uint32_t byte = (selector & 4 ? high : low) >> 8 * (selector & 3) & 0xff;
    const uint32_t sign = byte & 0x80 ? 0xff : 0;
    result |= (selector & 8 ? sign : byte) << 8 * place;
  }
  return result;
}

// dp4a.u32.s32: four unsigned bytes times four signed ones.
uint32_t add_dot_of_bytes(uint32_t a, uint32_t b, uint32_t sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += uint8_t(a >> shift) * int8_t(b >> shift);
  return sum;
}

// shf.l.wrap and shf.r.wrap: 32 bits out of two words that are shifted as one.
uint32_t funnel_left(uint64_t low, uint64_t high, uint32_t count) { return (high << 32 | low) << count % 32 >> 32; }
uint32_t funnel_right(uint64_t low, uint64_t high, uint32_t count) { return (high << 32 | low) >> count % 32; }

// For a type such as `.s32` or `.u64`.
template <class T>
void add_arithmetic(InstructionSet& set, const std::string& type) {
  using W = Wrapping<T>;
  set.add("add" + type, lanewise([](W a, W b) { return T(a + b); }));
  set.add("sub" + type, lanewise([](W a, W b) { return T(a - b); }));
  set.add("mul.lo" + type, lanewise([](W a, W b) { return T(a * b); }));
  set.add("mad.lo" + type, lanewise([](W a, W b, W c) { return T(a * b + c); }));
  set.add("mul.hi" + type, lanewise([](T a, T b) { return T(Whole<T>(a) * b >> kBitsOf<T>); }));
  set.add("div" + type, with_divisor_checked<T>(lanewise([](T a, T b) { return b ? T(Whole<T>(a) / b) : T{}; })));
  set.add("rem" + type, with_divisor_checked<T>(lanewise([](T a, T b) { return b ? T(Whole<T>(a) % b) : T{}; })));
  set.add("min" + type, lanewise([](T a, T b) { return std::min(a, b); }));
  set.add("max" + type, lanewise([](T a, T b) { return std::max(a, b); }));
  set.add("shr" + type, lanewise([](T a, uint32_t count) { return shift_right(a, count); }));
  if constexpr (std::is_signed_v<T>) {
    set.add("neg" + type, lanewise([](W a) { return T(-a); }));
    set.add("abs" + type, lanewise([](T a) { return T(a < 0 ? -W(a) : a); }));
  }
  if constexpr (sizeof(T) < 8) {
    using Twice = std::conditional_t<sizeof(T) == 2, uint32_t, uint64_t>;
    set.add("mul.wide" + type, lanewise([](T a, T b) { return Twice(Whole<T>(a) * b); }));
    set.add("mad.wide" + type, lanewise([](T a, T b, Twice c) { return Twice(Whole<T>(a) * b) + c; }));
  }
  if constexpr (sizeof(T) > 2) {
    set.add("bfe" + type, lanewise([](T a, uint8_t first, uint8_t length) { return extract_field(a, first, length); }));
  }
}

template <class T>
void add_equality(InstructionSet& set, const std::string& type) {
  set.add("setp.eq" + type, lanewise([](T a, T b) { return a == b; }));
  set.add("setp.ne" + type, lanewise([](T a, T b) { return a != b; }));
}

template <class T>
void add_comparisons(InstructionSet& set, const std::string& type) {
  add_equality<T>(set, type);
  set.add("setp.lt" + type, lanewise([](T a, T b) { return a < b; }));
  set.add("setp.le" + type, lanewise([](T a, T b) { return a <= b; }));
  set.add("setp.gt" + type, lanewise([](T a, T b) { return a > b; }));
  set.add("setp.ge" + type, lanewise([](T a, T b) { return a >= b; }));
}

// A conversion cuts or extends a number, and then extends it to the register's width.
template <class To>
void add_conversions_to(InstructionSet& set, const std::string& type) {
  set.add("cvt" + type + ".s8", lanewise([](int8_t a) { return To(a); }));
  set.add("cvt" + type + ".u8", lanewise([](uint8_t a) { return To(a); }));
  set.add("cvt" + type + ".s16", lanewise([](int16_t a) { return To(a); }));
  set.add("cvt" + type + ".u16", lanewise([](uint16_t a) { return To(a); }));
  set.add("cvt" + type + ".s32", lanewise([](int32_t a) { return To(a); }));
  set.add("cvt" + type + ".u32", lanewise([](uint32_t a) { return To(a); }));
  set.add("cvt" + type + ".s64", lanewise([](int64_t a) { return To(a); }));
  set.add("cvt" + type + ".u64", lanewise([](uint64_t a) { return To(a); }));
}

template <class T>
void add_number_type(InstructionSet& set, const std::string& type) {
  add_arithmetic<T>(set, type);
  add_comparisons<T>(set, type);
  add_conversions_to<T>(set, type);
}

// For a type such as `.b32`.
template <class T>
void add_bit_type(InstructionSet& set, const std::string& type) {
  add_equality<T>(set, type);
  set.add("and" + type, lanewise([](T a, T b) { return T(a & b); }));
  set.add("or" + type, lanewise([](T a, T b) { return T(a | b); }));
  set.add("xor" + type, lanewise([](T a, T b) { return T(a ^ b); }));
  set.add("not" + type, lanewise([](T a) { return T(~a); }));
  set.add("shl" + type, lanewise([](Wrapping<T> a, uint32_t count) { return T(count < kBitsOf<T> ? a << count : 0); }));
  if constexpr (sizeof(T) > 2) {
    set.add("bfi" + type,
            lanewise([](T a, T base, uint8_t first, uint8_t length) { return insert_field(a, base, first, length); }));
  }
}

void add_predicate_logic(InstructionSet& set) {
  set.add("and.pred", lanewise([](bool a, bool b) { return a && b; }));
  set.add("or.pred", lanewise([](bool a, bool b) { return a || b; }));
  set.add("xor.pred", lanewise([](bool a, bool b) { return a != b; }));
  set.add("not.pred", lanewise([](bool a) { return !a; }));
}

}  // namespace

void add_integers(InstructionSet& set) {
  add_number_type<int16_t>(set, ".s16");
  add_number_type<uint16_t>(set, ".u16");
  add_number_type<int32_t>(set, ".s32");
  add_number_type<uint32_t>(set, ".u32");
  add_number_type<int64_t>(set, ".s64");
  add_number_type<uint64_t>(set, ".u64");
  add_bit_type<uint16_t>(set, ".b16");
  add_bit_type<uint32_t>(set, ".b32");
  add_bit_type<uint64_t>(set, ".b64");
  add_predicate_logic(set);
  set.add("prmt.b32", lanewise([](uint32_t a, uint32_t b, uint32_t c) { return permute(a, b, c); }));
  set.add("dp4a.u32.s32", lanewise([](uint32_t a, uint32_t b, uint32_t c) { return add_dot_of_bytes(a, b, c); }));
  set.add("shf.l.wrap.b32", lanewise([](uint32_t a, uint32_t b, uint32_t c) { return funnel_left(a, b, c); }));
  set.add("shf.r.wrap.b32", lanewise([](uint32_t a, uint32_t b, uint32_t c) { return funnel_right(a, b, c); }));
}

}  // namespace ptx
