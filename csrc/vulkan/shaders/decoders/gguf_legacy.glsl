// Column c's fifth bit was packed as bit c / 4 of byte c % 4.
uvec4 five_bits(uint header, uint quad) {
  return nibble_planes(header + 4, quad) | bits_of_bytes(u32(header), quad, 1) << 4;
}

#ifdef Q2_0
uint block_bytes() { return 18; }
mat4 weights(uint step, uint quad) {
  return centred(bits_of_bytes(u32(2 + 8 * step + quad / 4 * 4), quad % 4 * 2, 2), 1);
}
vec4 scale(uint step, uint half_step) { return f16(0); }
#endif

#ifdef Q4_0
uint block_bytes() { return 18; }
mat4 weights(uint step, uint quad) { return centred(nibble_planes(2, quad), 8); }
vec4 scale(uint step, uint half_step) { return f16(0); }
#endif

#ifdef Q4_1
uint block_bytes() { return 20; }
mat4 weights(uint step, uint quad) { return affine(centred(nibble_planes(4, quad), 0), f16(0), f16(2)); }
vec4 scale(uint step, uint half_step) { return vec4(1); }
#endif

#ifdef Q5_0
uint block_bytes() { return 22; }
mat4 weights(uint step, uint quad) { return centred(five_bits(2, quad), 16); }
vec4 scale(uint step, uint half_step) { return f16(0); }
#endif

#ifdef Q5_1
uint block_bytes() { return 24; }
mat4 weights(uint step, uint quad) { return affine(centred(five_bits(4, quad), 0), f16(0), f16(2)); }
vec4 scale(uint step, uint half_step) { return vec4(1); }
#endif

#ifdef Q8_0
uint block_bytes() { return 34; }
mat4 weights(uint step, uint quad) { return centred(u32(2 + 4 * quad), 128); }
vec4 scale(uint step, uint half_step) { return f16(0); }
#endif
