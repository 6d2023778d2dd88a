#ifdef Iq4Nl
#define CODEBOOK_ZERO 127
uint block_bytes() { return 18; }
mat4 weights(uint step, uint quad) { return look_up(nibble_planes(2, quad)); }
vec4 scale(uint step, uint half_step) { return f16(0); }
#endif

#ifdef Iq4Xs
#define CODEBOOK_ZERO 127
uint block_bytes() { return 136; }
mat4 weights(uint step, uint quad) { return look_up(nibble_planes(8 + 16 * step, quad)); }
vec4 scale(uint step, uint half_step) {
  return f16(0) * (vec4(u32(4) >> 4 * step & 15 | (u16(2) >> 2 * step & 3) << 4) - 32);
}
#endif
