#ifdef Int4
uint block_bytes() { return scale_bytes() + projection.block_columns / 2; }
mat4 weights(uint step, uint quad) { return centred(packed_nibbles(scale_bytes() + 16 * step, quad), 8); }
vec4 scale(uint step, uint half_step) { return stored_scale(); }
#endif

#ifdef Int4ZeroPoint
uint block_bytes() { return scale_bytes() + 1 + projection.block_columns / 2; }
mat4 weights(uint step, uint quad) {
  return centred(packed_nibbles(scale_bytes() + 1 + 16 * step, quad), vec4(u8(scale_bytes())));
}
vec4 scale(uint step, uint half_step) { return stored_scale(); }
#endif
