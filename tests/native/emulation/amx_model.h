// AMX as Intel's manual describes it. Whatever would fault on the hardware throws here.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "bf16_model.h"

namespace model {

class Amx {
 public:
  void load_config(const void* from) {
    std::memcpy(&config_, from, sizeof config_);
    require(config_.palette <= 1, "no such palette");
    if (config_.palette == 0) config_ = {};
    require(std::count(config_.reserved, config_.reserved + 14, 0) == 14 && !config_.start_row, "reserved bytes set");
    for (int tile = 0; tile < 16; ++tile) {
      require(rows(tile) <= (tile < 8 ? 16 : 0) && bytes(tile) <= 64 && !rows(tile) == !bytes(tile), "no such shape");
    }
    std::memset(tiles_, 0, sizeof tiles_);
  }

  void store_config(void* to) const { std::memcpy(to, &config_, sizeof config_); }

  void zero(int tile) { std::memset(checked(tile), 0, sizeof(Tile)); }

  void load(int tile, const void* from, long stride) {
    zero(tile);
    for (int row = 0; row < rows(tile); ++row)
      std::memcpy(tiles_[tile][row], static_cast<const char*>(from) + row * stride, bytes(tile));
  }

  void store(int tile, void* to, long stride) {
    checked(tile);
    for (int row = 0; row < rows(tile); ++row)
      std::memcpy(static_cast<char*>(to) + row * stride, tiles_[tile][row], bytes(tile));
  }

  __attribute__((optimize("O3"))) void multiply_signed_bytes(int sums, int left, int right) {
    check_product(sums, left, right);
    for (int row = 0; row < rows(sums); ++row) {
      for (int depth = 0; depth < rows(right); ++depth) {
        for (int shift = 0; shift < 32; shift += 8) {
          const int factor = int8_t(tiles_[left][row][depth] >> shift);
          for (int column = 0; column < 16; ++column)
            tiles_[sums][row][column] += factor * (int32_t(tiles_[right][depth][column] << (24 - shift)) >> 24);
        }
      }
    }
  }

  // The even and the odd products are summed apart.
  void multiply_bf16(int sums, int left, int right) {
    check_product(sums, left, right);
    for (int row = 0; row < rows(sums); ++row) {
      float parts[2][16] = {};
      for (int depth = 0; depth < rows(right); ++depth) {
        for (const int half : {0, 1})
          add_products<0>(parts[half], &tiles_[left][row][depth], tiles_[right][depth], half);
      }
      for (int column = 0; column < 16; ++column) {
        uint32_t& sum = tiles_[sums][row][column];
        const float added = flushed(parts[0][column] + parts[1][column]);
        sum = std::bit_cast<uint32_t>(flushed(flushed(std::bit_cast<float>(sum)) + added));
      }
    }
  }

 private:
  using Tile = uint32_t[16][16];

  static void require(bool condition, const char* fault) {
    if (!condition) throw std::logic_error(std::string("AMX would fault: ") + fault);
  }

  int rows(int tile) const { return config_.rows[tile]; }
  int bytes(int tile) const { return config_.row_bytes[tile]; }

  Tile& checked(int tile) {
    require(tile < 8 && rows(tile) > 0 && bytes(tile) % 4 == 0, "a register is not configured");
    return tiles_[tile];
  }

  void check_product(int sums, int left, int right) {
    for (const int tile : {sums, left, right}) checked(tile);
    require(sums != left && sums != right && left != right, "a register is named twice");
    require(rows(sums) == rows(left) && bytes(left) == 4 * rows(right) && bytes(sums) == bytes(right), "shapes differ");
  }

  struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } config_{};
  Tile tiles_[8] = {};
};

inline thread_local Amx amx;

}  // namespace model

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbssd
#undef _tile_dpbf16ps
#define _tile_loadconfig model::amx.load_config
#define _tile_storeconfig model::amx.store_config
#define _tile_zero model::amx.zero
#define _tile_loadd model::amx.load
#define _tile_stored model::amx.store
#define _tile_dpbssd model::amx.multiply_signed_bytes
#define _tile_dpbf16ps model::amx.multiply_bf16
