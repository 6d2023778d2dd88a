// The codebook holds E2M1's values doubled, so every scale here is halved.
#if defined(Mxfp4) || defined(GgufMxfp4) || defined(Nvfp4) || defined(GgufNvfp4)
#define CODEBOOK_ZERO 12
#endif

// 2^(exponent - 128) may be subnormal, so the weights take one of two factors, and the scale the other.
vec4 e8m0_factor(uint which) { return uintBitsToFloat((u8(0) + which) / 2 + 63 << 23); }
mat4 under_e8m0(uvec4 codes) {
  const vec4 factor = e8m0_factor(0);
  return matrixCompMult(look_up(codes), mat4(factor, factor, factor, factor));
}
vec4 nan_where(bvec4 condition, vec4 value) { return mix(value, uintBitsToFloat(uvec4(kNan)), condition); }

#ifdef Mxfp4
uint block_bytes() { return 17; }
mat4 weights(uint step, uint quad) { return under_e8m0(packed_nibbles(1, quad)); }
vec4 scale(uint step, uint half_step) { return nan_where(equal(u8(0), uvec4(255)), e8m0_factor(1)); }
#endif

#ifdef GgufMxfp4
uint block_bytes() { return 17; }
mat4 weights(uint step, uint quad) { return under_e8m0(nibble_planes(1, quad)); }
vec4 scale(uint step, uint half_step) { return e8m0_factor(1); }
#endif

#ifdef Nvfp4
uint block_bytes() { return 18; }
mat4 weights(uint step, uint quad) { return look_up(packed_nibbles(2, quad)); }
vec4 scale(uint step, uint half_step) {
  const uvec4 byte = u8(half_step);
  return nan_where(equal(byte & 0x7f, uvec4(0x7f)), 0.5 * e4m3(byte));
}
#endif

#ifdef GgufNvfp4
uint block_bytes() { return 36; }
mat4 weights(uint step, uint quad) {
  return look_up(nibbles(u32(4 + 16 * step + quad / 4 * 8 + quad % 2 * 4), quad / 2 % 2));
}
vec4 scale(uint step, uint half_step) { return 0.5 * e4m3(u8(2 * step + half_step)); }
#endif
