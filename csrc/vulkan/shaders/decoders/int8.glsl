#ifdef Int8
uint block_bytes() { return scale_bytes() + projection.block_columns; }
mat4 weights(uint step, uint quad) { return centred(u32(scale_bytes() + 32 * step + 4 * quad), 128); }
vec4 scale(uint step, uint half_step) { return stored_scale(); }
#endif
