#if defined(Bf16) || defined(Fp16)
uint block_bytes() { return 2 * padded_block_columns(); }
vec4 scale(uint step, uint half_step) { return vec4(1); }
#endif

#ifdef Bf16
mat4 weights(uint step, uint quad) {
  const uvec4 first = u32(64 * step + 8 * quad);
  const uvec4 second = u32(64 * step + 8 * quad + 4);
  return mat4(uintBitsToFloat(first << 16), uintBitsToFloat(first & 0xffff0000u), uintBitsToFloat(second << 16),
              uintBitsToFloat(second & 0xffff0000u));
}
#endif

#ifdef Fp16
mat4 weights(uint step, uint quad) {
  const uint offset = 64 * step + 8 * quad;
  return mat4(f16(offset), f16(offset + 2), f16(offset + 4), f16(offset + 6));
}
#endif
