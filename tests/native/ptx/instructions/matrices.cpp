// The tensor cores' instructions: ldmatrix and mma. A warp's lanes form eight groups of four members.
#include <cstring>

#include "../instruction_set.h"
#include "narrow_floats.h"

namespace ptx {
namespace {

// Lanes 8m to 8m + 7 give the addresses of matrix m's rows. A lane gets its member's word of its group's row.
Action decode_load_matrices(const Statement& statement) {
  allow_only(statement, {"sync", "aligned", "m8n8", "x1", "x2", "x4", "shared", "b16"});
  return [&matrices = statement.operands[0].registers, &address = statement.operands[1]](Warp& warp, Mask) {
    uint32_t rows[kLanes][4];
    for (size_t lane = 0; lane < 8 * matrices.size(); ++lane) {
      const uint8_t* row = warp.use_shared(warp.address(address, lane), sizeof rows[0], lane, SharedMemory::Use::kRead);
      std::memcpy(rows[lane], row, sizeof rows[0]);
    }
    for (size_t matrix = 0; matrix < matrices.size(); ++matrix) {
      for (int lane = 0; lane < kLanes; ++lane) warp.set(matrices[matrix], lane, rows[8 * matrix + lane / 4][lane % 4]);
    }
  };
}

// The types of mma's elements. `read` takes one from the low bits of a word.
template <class Byte>
struct ByteElement {
  static constexpr int kBits = 8;
  using Accumulator = int32_t;
  using Sum = uint32_t;  // which wraps
  static Sum read(uint32_t bits) { return Byte(bits); }
};

// Floats are summed in fp64 and rounded once. A real tensor core truncates, so its last bits differ.
struct FloatElement {
  using Accumulator = float;
  using Sum = double;
};

struct Bf16Element : FloatElement {
  static constexpr int kBits = 16;
  static Sum read(uint32_t bits) { return Bf16::widen(bits); }
};

struct Tf32Element : FloatElement {
  static constexpr int kBits = 32;
  static Sum read(uint32_t bits) { return std::bit_cast<float>(bits & kTf32Bits); }
};

// D = A B + C, where A has 16 rows and B has 8 columns. With n elements in a register, the manual lays them out so:
//   register r of A: row group + 8 * (r % 2), columns from n * (member + 4 * (r / 2))
//   register r of B: column group, rows from n * (member + 4 * r)
//   register r of C and of D: row group + 8 * (r / 2), column 2 * member + r % 2
template <int kDepth, class A, class B>
class MatrixProduct {
  static constexpr int kInRegister = 32 / A::kBits;
  static constexpr size_t kRegistersOfB = kDepth / kInRegister / 4;
  using Sum = typename A::Sum;
  using Accumulator = typename A::Accumulator;

 public:
  explicit MatrixProduct(const Statement& statement)
      : d_(statement.operands[0].registers),
        a_(statement.operands[1].registers),
        b_(statement.operands[2].registers),
        c_(statement.operands[3].registers) {}

  void operator()(Warp& warp, Mask) const {
    Sum a[16][kDepth];
    Sum b[kDepth][8];
    Sum sums[16][8];
    for (int lane = 0; lane < kLanes; ++lane) {
      read_a(warp, lane, a);
      read_b(warp, lane, b);
      for (int r = 0; r < 4; ++r) element_of(sums, lane, r) = warp.get<Accumulator>(c_[r], lane);
    }
    for (int row = 0; row < 16; ++row) {
      for (int inner = 0; inner < kDepth; ++inner) {
        for (int column = 0; column < 8; ++column) sums[row][column] += a[row][inner] * b[inner][column];
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int r = 0; r < 4; ++r) warp.set(d_[r], lane, result_bits(Accumulator(element_of(sums, lane, r))));
    }
  }

 private:
  void read_a(const Warp& warp, int lane, Sum (&a)[16][kDepth]) const {
    for (size_t r = 0; r < 2 * kRegistersOfB; ++r) {
      const uint32_t word = warp.get<uint32_t>(a_[r], lane);
      const int row = lane / 4 + 8 * (r % 2);
      const int first_column = kInRegister * (lane % 4 + 4 * (r / 2));
      for (int index = 0; index < kInRegister; ++index)
        a[row][first_column + index] = A::read(word >> A::kBits * index);
    }
  }

  void read_b(const Warp& warp, int lane, Sum (&b)[kDepth][8]) const {
    for (size_t r = 0; r < kRegistersOfB; ++r) {
      const uint32_t word = warp.get<uint32_t>(b_[r], lane);
      const int first_row = kInRegister * (lane % 4 + 4 * r);
      for (int index = 0; index < kInRegister; ++index)
        b[first_row + index][lane / 4] = B::read(word >> B::kBits * index);
    }
  }

  static Sum& element_of(Sum (&sums)[16][8], int lane, int r) {
    return sums[lane / 4 + 8 * (r / 2)][2 * (lane % 4) + r % 2];
  }

  const std::vector<Register>& d_;
  const std::vector<Register>& a_;
  const std::vector<Register>& b_;
  const std::vector<Register>& c_;
};

template <int kDepth, class A, class B>
void add_product(InstructionSet& set, const std::string& types) {
  const std::string name = "mma.sync.aligned.m16n8k" + std::to_string(kDepth) + ".row.col." + types;
  set.add(name, [](const Statement& statement) { return MatrixProduct<kDepth, A, B>(statement); });
}

}  // namespace

void add_matrices(InstructionSet& set) {
  using S8 = ByteElement<int8_t>;
  using U8 = ByteElement<uint8_t>;
  set.add("ldmatrix", decode_load_matrices);
  add_product<16, S8, S8>(set, "s32.s8.s8.s32");
  add_product<16, U8, S8>(set, "s32.u8.s8.s32");
  add_product<32, S8, S8>(set, "s32.s8.s8.s32");
  add_product<32, U8, S8>(set, "s32.u8.s8.s32");
  add_product<16, Bf16Element, Bf16Element>(set, "f32.bf16.bf16.f32");
  add_product<8, Tf32Element, Tf32Element>(set, "f32.tf32.tf32.f32");
}

}  // namespace ptx
