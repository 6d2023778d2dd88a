#ifdef Q6_0
uint block_bytes() { return 26; }
mat4 weights(uint step, uint quad) { return centred(six_bit_quad(2 + quad / 4 * 12, quad % 4), 32); }
vec4 scale(uint step, uint half_step) { return f16(0); }
#endif

#ifdef Q8KR1
uint block_bytes() { return 258; }
mat4 weights(uint step, uint quad) { return centred(u32(2 + 32 * step + 4 * quad), 128); }
vec4 scale(uint step, uint half_step) { return f16(0); }
#endif
