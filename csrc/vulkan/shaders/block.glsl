// Reads the packed layout of formats/layout.h, four rows at a time. Weights are reached by address and not through a
// descriptor, so maxStorageBufferRange does not limit a bank.
layout(buffer_reference, buffer_reference_align = 4) restrict readonly buffer Words { uint at[]; };
layout(buffer_reference, buffer_reference_align = 8) restrict readonly buffer Pairs { uvec2 at[]; };
layout(buffer_reference, buffer_reference_align = 16) restrict readonly buffer Quads { uvec4 at[]; };

const uint kF32 = 0;
const uint kBF16 = 1;

// Mirrored in runtime/layer.h.
layout(push_constant) uniform Projection {
  uvec4 codebook;
  uvec2 strips;
  uint rows, columns, block_columns, scale_type, tile_bytes;
  bool has_bias, is_down, is_weighted;
} projection;

uvec2 expert;  // its address
uint block;    // bytes from there
uint quarter;  // of the tile's 16 rows

// A codebook that is too long for `projection.codebook` is compiled in, as words.
#ifndef CODEBOOK_BYTES
#define CODEBOOK_BYTES 0
#endif
#if CODEBOOK_BYTES > 16
const uint kCodebookWords[] = {CODEBOOK_WORDS};
const uint kCodebookSize = 4 * kCodebookWords.length();
uint codebook_word(uint index) { return kCodebookWords[index]; }
#else
const uint kCodebookSize = 16;
// Push constants must not be indexed by thread: AMD's RADV reads them once for a whole wave. So this indexes a copy.
uint codebook_word(uint index) {
  const uvec4 words = projection.codebook;
  return words[index];
}
#endif
shared float codebook[kCodebookSize];  // filled if the decoder defines CODEBOOK_ZERO

uvec4 u32(uint offset) { return Quads(expert).at[block / 16 + offset + quarter]; }
uvec4 u16(uint offset) { return Pairs(expert).at[block / 8 + 2 * offset + quarter].xxyy >> uvec4(0, 16, 0, 16) & 0xffff; }
uvec4 u8(uint offset) { return uvec4(Words(expert).at[block / 4 + 4 * offset + quarter]) >> uvec4(0, 8, 16, 24) & 255; }

vec4 with_sign(vec4 magnitude, uvec4 top_bit) {
  return uintBitsToFloat(floatBitsToUint(magnitude) | top_bit & 0x80000000u);
}

// The magnitude of a small float whose fields lie where fp32 has them. A subnormal one is first read as if normal.
vec4 small_float(uvec4 fields, uint bias) {
  const vec4 if_normal = uintBitsToFloat(fields + (127 - bias << 23));
  return min(if_normal, 2 * if_normal - uintBitsToFloat(128 - bias << 23));
}

vec4 e4m3(uvec4 byte) { return with_sign(small_float((byte & 0x7f) << 20, 7), byte << 24); }

vec4 f16(uint offset) {
  const uvec4 bits = u16(offset);
  const uvec4 fields = (bits & 0x7fff) << 13;
  const bvec4 is_finite = lessThan(fields, uvec4(31 << 23));
  return with_sign(mix(uintBitsToFloat(fields | 255 << 23), small_float(fields, 15), is_finite), bits << 16);
}

// A scale in the checkpoint's type, usually at the start of the block.
uint scale_bytes() { return projection.scale_type == kF32 ? 4 : 2; }
vec4 stored_scale(uint offset) {
  if (projection.scale_type == kF32) return uintBitsToFloat(u32(offset));
  return projection.scale_type == kBF16 ? uintBitsToFloat(u16(offset) << 16) : f16(offset);
}
vec4 stored_scale() { return stored_scale(0); }

uint padded_block_columns() { return 32 * steps_of(projection.block_columns); }

// Codes are a word for each row, with a byte for each of a quad's columns.
uvec4 bits_of_bytes(uvec4 word, uint first, uint count) { return word >> first & 0x01010101u * ((1u << count) - 1); }
uvec4 nibbles(uvec4 word, uint high) { return bits_of_bytes(word, 4 * high, 4); }
uvec4 packed_nibbles(uint offset, uint quad) { return nibbles(u32(offset + quad / 2 * 4), quad % 2); }
uvec4 nibble_planes(uint offset, uint quad) { return nibbles(u32(offset + quad % 4 * 4), quad / 4); }

mat4 centred(uvec4 codes, vec4 zero) {
  return mat4(vec4(codes & 255) - zero, vec4(codes >> 8 & 255) - zero, vec4(codes >> 16 & 255) - zero,
              vec4(codes >> 24) - zero);
}
mat4 centred(uvec4 codes, float zero) { return centred(codes, vec4(zero)); }

// The products are exact, so it does not matter whether a device fuses them with the sums.
mat4 affine(mat4 codes, vec4 factor, vec4 offset) {
  return mat4(codes[0] * factor + offset, codes[1] * factor + offset, codes[2] * factor + offset,
              codes[3] * factor + offset);
}

vec4 entries(uvec4 index) { return vec4(codebook[index.x], codebook[index.y], codebook[index.z], codebook[index.w]); }
mat4 look_up(uvec4 codes) {
  return mat4(entries(codes & 255), entries(codes >> 8 & 255), entries(codes >> 16 & 255), entries(codes >> 24));
}
