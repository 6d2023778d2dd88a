// Four bytes hold the scales of steps 0-3 in their low nibbles, and those of 4-7 in their high ones.
uvec4 nibble_of_step(uint step) { return u32(2) >> step % 4 * 8 + step / 4 * 4 & 15; }

#ifdef Iq2Ks
#define ROW_SCALE_BYTES 2
uint block_bytes() { return 70; }
mat4 weights(uint step, uint quad) { return shifted_values(indices(6, step, quad), u16(0) >> step); }
vec4 scale(uint step, uint half_step) { return vec4(u32(2) >> 4 * step & 15 | u16(0) >> 4 + step & 16) - 16; }
#endif

#ifdef Iq3Ks
#define ROW_SCALE_BYTES 2
uint block_bytes() { return 102; }
mat4 weights(uint step, uint quad) { return shifted_values(indices(6, step, quad), u16(0) >> 8 + step); }
vec4 scale(uint step, uint half_step) { return vec4(nibble_of_step(step) | (u16(0) >> step & 1) << 4) - 16; }
#endif

#if defined(Iq4Ks) || defined(Iq5Ks)
#define ROW_SCALE_BYTES 4
uint block_bytes() { return 8 + 32 * INDEX_BITS; }
mat4 weights(uint step, uint quad) { return shifted_values(indices(8, step, quad), u8(step)); }
vec4 scale(uint step, uint half_step) { return vec4(u8(step) & 254) - 127; }
#endif

#ifdef Iq4Kss
#define ROW_SCALE_BYTES 4
uint block_bytes() { return 128; }
mat4 weights(uint step, uint quad) {
  const uvec4 gray = u32(16 * step + quad % 4 * 4) & 0xfffefffeu;
  return shifted_values(nibbles(gray ^ gray >> 1, quad / 4), u32(16 * step));
}
vec4 scale(uint step, uint half_step) {
  uvec4 halves = uvec4(0);
  for (uint word = 0; word < 4; ++word) halves |= (u32(16 * step + 4 * word) & 0x00010001) << word;
  return vec4((halves | halves >> 12) & 254) - 127;
}
#endif

#ifdef Iq2Kl
#define ROW_SCALE_BYTES 2
#define CODEBOOK_ZERO 63
uint block_bytes() { return 86; }
mat4 weights(uint step, uint quad) {
  const uvec4 fifth = bits_of_bytes(u32(70 + step / 2 * 4), step % 2 * 4 + quad / 2, 1);
  const uvec4 pairs = (packed_nibbles(6 + 8 * step, quad / 2) | fifth << 4) >> quad % 2 * 8 & 0x00ff00ff;
  return look_up(pairs | pairs << 8 | 0x20002000);
}
vec4 scale(uint step, uint half_step) { return vec4(nibble_of_step(step) | (u16(0) >> 2 * step & 3) << 4) - 32; }
#endif
