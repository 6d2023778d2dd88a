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

#ifdef Mxfp8  // whose multiplier is plain. The factors of fp4.glsl make half of the scale.
uint block_bytes() { return 33; }
mat4 weights(uint step, uint quad) {
  const vec4 factor = 2 * e8m0_factor(0);
  return matrixCompMult(fp8_quad(u32(1 + 4 * quad)), mat4(factor, factor, factor, factor));
}
vec4 scale(uint step, uint half_step) { return nan_where(equal(u8(0), uvec4(255)), e8m0_factor(1)); }
#endif
