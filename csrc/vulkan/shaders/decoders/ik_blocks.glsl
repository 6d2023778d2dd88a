#ifdef Iq2K
#define IK_HEADER 12
vec4 group_scale(uint step, uint group) { return vec4(nibbles(u8(4 + step), group)) - 8; }
#endif

#ifdef Iq3K
#define IK_HEADER 14
vec4 group_scale(uint step, uint group) {
  return (1 - 2 * vec4(u16(4) >> 2 * step + group & 1)) * vec4(2 * nibbles(u8(6 + step), group) + 1);
}
#endif

#if defined(Iq4K) || defined(Iq5K)
#define IK_HEADER 16
vec4 group_scale(uint step, uint group) {
  return vec4((u32(4) >> 4 * step << 8 | u8(8 + step)) >> 6 * group & 63 ^ 32) - 32;
}
#endif

#ifdef Iq6K
#define IK_HEADER 20
vec4 group_scale(uint step, uint group) { return vec4(u16(4 + 2 * step) >> 8 * group & 255 ^ 128) - 128; }
#endif

#ifdef IK_HEADER
uint block_bytes() { return IK_HEADER + 32 * INDEX_BITS; }
mat4 weights(uint step, uint quad) {
  return shifted_values(indices(IK_HEADER, step, quad), u16(2) >> 2 * step + quad / 4);
}
vec4 scale(uint step, uint half_step) { return f16(0) * group_scale(step, half_step); }
#endif
