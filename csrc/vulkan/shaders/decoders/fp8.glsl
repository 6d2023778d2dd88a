// A word holds four columns in the order 0, 2, 1, 3. The expert's multiplier includes 2^20.
mat4 fp8_quad(uvec4 word) { return mat4(e4m3(word), e4m3(word >> 16), e4m3(word >> 8), e4m3(word >> 24)); }

#ifdef Fp8
uint block_bytes() { return scale_bytes() + padded_block_columns(); }
mat4 weights(uint step, uint quad) { return fp8_quad(u32(scale_bytes() + 32 * step + 4 * quad)); }
vec4 scale(uint step, uint half_step) { return stored_scale() * uintBitsToFloat(127 - 20 << 23); }
#endif

#ifdef Fp8TileScale  // whose scale was packed times 2^100
uint block_bytes() { return 1 + padded_block_columns(); }
mat4 weights(uint step, uint quad) { return fp8_quad(u32(1 + 32 * step + 4 * quad)); }
vec4 scale(uint step, uint half_step) {
  return vec4(uintBitsToFloat(Words(expert).at[block / 4]) * uintBitsToFloat(127 - 120 << 23));
}
#endif
