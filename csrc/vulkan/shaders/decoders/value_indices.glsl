// What ik_blocks.glsl and ik_rows.glsl share.
#if defined(Iq2K) || defined(Iq2Ks)
#define INDEX_BITS 2
#define CODEBOOK_ZERO 31
#define SHIFT 5
#elif defined(Iq3K) || defined(Iq3Ks)
#define INDEX_BITS 3
#define CODEBOOK_ZERO 63
#define SHIFT 4
#elif defined(Iq4K) || defined(Iq4Ks) || defined(Iq4Kss)
#define INDEX_BITS 4
#define CODEBOOK_ZERO 127
#define SHIFT 4
#elif defined(Iq5K) || defined(Iq5Ks)
#define INDEX_BITS 5
#define CODEBOOK_ZERO 126
#define SHIFT 2
#elif defined(Iq6K)
#define INDEX_BITS 6
#define CODEBOOK_ZERO 127
#define SHIFT 1
#endif

#ifdef INDEX_BITS
// A byte for each, from a block whose indices follow a header.
uvec4 indices(uint header, uint step, uint quad) {
  const uint own = header + 4 * INDEX_BITS * step;
#if INDEX_BITS == 2
  return bits_of_bytes(u32(own + quad / 4 * 4), quad % 4 * 2, 2);
#elif INDEX_BITS == 3
  if (quad < 6) return packed_nibbles(own, quad);
  const uint fourth = quad % 2 * 4 + 3;
  return bits_of_bytes(u32(own), fourth, 1) | bits_of_bytes(u32(own + 4), fourth, 1) << 1 |
         bits_of_bytes(u32(own + 8), fourth, 1) << 2;
#elif INDEX_BITS == 4
  return nibble_planes(own, quad);
#else
  uvec4 bytes = packed_nibbles(own, quad);
  for (uint bit = 4; bit < INDEX_BITS; ++bit) bytes |= bits_of_bytes(u32(own + 4 * bit), quad, 1) << bit;
  return bytes;
#endif
}

mat4 shifted_values(uvec4 bytes, uvec4 lowest_bit) {
  return affine(look_up(bytes), vec4(1), SHIFT * vec4(lowest_bit & 1));
}
#endif
