// In 64 bytes, four steps share each run of 32, two bits to a step.
uvec4 two_bits(uint offset, uint step, uint quad) {
  return bits_of_bytes(u32(offset + step / 4 * 32 + 4 * quad), step % 4 * 2, 2);
}

// The scale (0) or the minimum (1). Steps 0-3 have a byte each. Steps 4-7 have a nibble, and those bytes' spare bits.
vec4 six_bits(uint step, uint which) {
  const uvec4 byte = u8(4 + 4 * which + step % 4);
  const uvec4 late = u8(12 + step % 4) >> 4 * which & 15 | byte >> 2 & 48;
  return f16(2 * which) * vec4(step < 4 ? byte & 63 : late);
}
uvec4 low_bits(uint offset, uint step, uint quad) { return nibbles(u32(offset + step / 2 * 32 + 4 * quad), step % 2); }
mat4 above_minimum(uvec4 codes, uint step) { return affine(centred(codes, 0), six_bits(step, 0), -six_bits(step, 1)); }

#ifdef Q2_K
uint block_bytes() { return 84; }
mat4 weights(uint step, uint quad) {
  const uvec4 both = u8(2 * step + quad / 4);
  return affine(centred(two_bits(16, step, quad), 0), f16(80) * vec4(both & 15), -f16(82) * vec4(both >> 4));
}
vec4 scale(uint step, uint half_step) { return vec4(1); }
#endif

#ifdef Q3_K
uint block_bytes() { return 110; }
mat4 weights(uint step, uint quad) {
  return centred(two_bits(32, step, quad) | bits_of_bytes(u32(4 * quad), step, 1) << 2, 4);
}
vec4 scale(uint step, uint half_step) {
  const uint index = 2 * step + half_step;
  const uvec4 low = u8(96 + index % 8) >> index / 8 * 4 & 15;
  const uvec4 high = u8(104 + index % 4) >> index / 4 * 2 & 3;
  return f16(108) * (vec4(low | high << 4) - 32);
}
#endif

#ifdef Q4_K
uint block_bytes() { return 144; }
mat4 weights(uint step, uint quad) { return above_minimum(low_bits(16, step, quad), step); }
vec4 scale(uint step, uint half_step) { return vec4(1); }
#endif

#ifdef Q5_K
uint block_bytes() { return 176; }
mat4 weights(uint step, uint quad) {
  return above_minimum(low_bits(48, step, quad) | bits_of_bytes(u32(16 + 4 * quad), step, 1) << 4, step);
}
vec4 scale(uint step, uint half_step) { return vec4(1); }
#endif

// One of the four quads that SixBitQuads packed into three words.
uvec4 six_bit_quad(uint at, uint index) {
  return (index < 3 ? u32(at + 4 * index) : ((u32(at + 8) >> 2 ^ u32(at + 4)) >> 2 ^ u32(at)) >> 2) & 0x3f3f3f3fu;
}

#ifdef Q6_K
uint block_bytes() { return 210; }
mat4 weights(uint step, uint quad) { return centred(six_bit_quad(18 + 24 * step + quad / 4 * 12, quad % 4), 32); }
vec4 scale(uint step, uint half_step) { return f16(0) * (vec4(u8(2 + 2 * step + half_step) ^ 128) - 128); }
#endif
