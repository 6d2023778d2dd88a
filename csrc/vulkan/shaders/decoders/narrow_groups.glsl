#if defined(NarrowInt4) || defined(NarrowInt4ZeroPoint)
#define NARROW_BITS 4
#elif defined(NarrowInt8) || defined(NarrowInt8ZeroPoint)
#define NARROW_BITS 8
#endif

#ifdef NARROW_BITS
uint group_of(uint step, uint half_step) { return uint(32 * (2 * step + half_step) >= projection.block_columns); }

#if defined(NarrowInt4ZeroPoint) || defined(NarrowInt8ZeroPoint)
uint header_bytes() { return 2 * scale_bytes() + 2; }
vec4 zero_point(uint group) { return vec4(u8(2 * scale_bytes() + group)); }
#else
uint header_bytes() { return 2 * scale_bytes(); }
vec4 zero_point(uint group) { return vec4(1 << NARROW_BITS - 1); }
#endif

uint block_bytes() { return header_bytes() + projection.block_columns * NARROW_BITS / 8; }
mat4 weights(uint step, uint quad) {
  const uint codes = header_bytes() + 4 * NARROW_BITS * step;
  return centred(NARROW_BITS == 4 ? packed_nibbles(codes, quad) : u32(codes + 4 * quad),
                 zero_point(group_of(step, quad / 4)));
}
vec4 scale(uint step, uint half_step) { return stored_scale(group_of(step, half_step) * scale_bytes()); }
#endif
