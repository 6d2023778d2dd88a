// A decoder reads what the codec of the same name in csrc/formats packed. The build defines one such name. It has:
//   uint block_bytes()               one row's share of a whole block
//   mat4 weights(step, quad)         columns 4 * quad to 4 * quad + 3 of a step of 32 columns in the block
//   vec4 scale(step, half_step)      what multiplies the products of 16 of those
// It defines ROW_SCALE_BYTES if its rows start with a scale.
// None relies on subnormal numbers, which a device may take as zero.
#include "decoders/float16.glsl"
#include "decoders/fp4.glsl"
#include "decoders/fp8.glsl"
#include "decoders/gguf_iq4.glsl"
#include "decoders/gguf_k.glsl"
#include "decoders/gguf_legacy.glsl"
#include "decoders/int4.glsl"
#include "decoders/int8.glsl"
#include "decoders/narrow_groups.glsl"
#include "decoders/value_indices.glsl"
// After the above, which they use.
#include "decoders/ik_blocks.glsl"
#include "decoders/ik_integers.glsl"
#include "decoders/ik_rows.glsl"

#ifndef ROW_SCALE_BYTES
#define ROW_SCALE_BYTES 0
#endif
