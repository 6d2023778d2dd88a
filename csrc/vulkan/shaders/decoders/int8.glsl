#ifdef Int8
uint block_bytes() { return scale_bytes() + projection.block_columns; }
mat4 weights(uint step, uint quad) { return centred(u32(scale_bytes() + 32 * step + 4 * quad), 128); }
vec4 scale(uint step, uint half_step) { return stored_scale(); }
#endif

#ifdef Int8ZeroPoint
uint block_bytes() { return scale_bytes() + 1 + projection.block_columns; }
mat4 weights(uint step, uint quad) {
  return centred(u32(scale_bytes() + 1 + 32 * step + 4 * quad), vec4(u8(scale_bytes())));
}
vec4 scale(uint step, uint half_step) { return stored_scale(); }
#endif
