// One projection, in fp32. A workgroup takes a strip of 32 rows for a group of routes to one expert, so each weight is
// decoded once for them all. Eight invocations hold the strip, four rows each, and sixteen such sets divide the columns.
// They meet in shared memory, so subgroups play no part. A route's operations do not depend on its group.
#version 450
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#include "pass.glsl"

#include "block.glsl"
#include "decoders.glsl"

layout(constant_id = 0) const uint kGroupRoutes = 1;
// A lone route waits for memory, so all of a step's loads start at once. A group has arithmetic enough.
const uint kUnrolledQuads = kGroupRoutes == 1 ? 8 : 1;

const uint kStripVectors = 8;
const uint kParts = kThreads / kStripVectors;

shared vec4 parts[kGroupRoutes * kThreads];

void main() {
  const uint thread = gl_LocalInvocationID.x;
  const uint vector = thread % kStripVectors;
  const uint strip = gl_WorkGroupID.y;
  const uvec4 group = job.at[job.groups + gl_WorkGroupID.x];  // the expert's address, its first route, how many
  const uvec4 offsets = Quads(projection.strips).at[strip];   // of tiles, bias and multiplier
  const uint steps = steps_of(projection.columns);
  const uint block_steps = steps_of(projection.block_columns);
  // Rows beyond the matrix read the strip's first tile, so that loops need no test. Their sums are never used.
  const bool second_tile = vector >= 4 && 32 * strip + 16 < projection.rows;
  const uint tile = offsets.x + (second_tile ? projection.tile_bytes : 0);
  expert = group.xy;
  quarter = vector % 4;
#ifdef CODEBOOK_ZERO
  if (thread < kCodebookSize) codebook[thread] = float(codebook_word(thread / 4) >> 8 * (thread % 4) & 255) - CODEBOOK_ZERO;
  barrier();
#endif

  uint inputs[kGroupRoutes];
  precise vec4 totals[kGroupRoutes], sums[kGroupRoutes];  // the latter of up to 16 columns, not yet scaled
  [[unroll]] for (uint member = 0; member < kGroupRoutes; ++member) {
    const uvec4 route = job.at[job.routes + group.z + min(member, group.w - 1)];
    inputs[member] = projection.is_down ? route.x * 8 * steps : job.x + route.y * 8 * steps;
    totals[member] = sums[member] = vec4(0);
  }

  for (uint step = thread / kStripVectors; step < steps; step += kParts) {
    block = tile + 16 * (ROW_SCALE_BYTES + step / block_steps * block_bytes());
    for (uint first = 0; first < 8; first += kUnrolledQuads) {
      [[unroll]] for (uint index = 0; index < kUnrolledQuads; ++index) {
        const uint quad = first + index;
        const mat4 columns = weights(step % block_steps, quad);
        [[unroll]] for (uint member = 0; member < kGroupRoutes; ++member) {
          const vec4 x = uintBitsToFloat(source[inputs[member] + 8 * step + quad]);
          [[unroll]] for (uint column = 0; column < 4; ++column) {
            sums[member] = fma(columns[column], vec4(x[column]), sums[member]);
          }
        }
        if (quad % 4 == 3) {
          const vec4 factor = scale(step % block_steps, quad / 4);
          [[unroll]] for (uint member = 0; member < kGroupRoutes; ++member) {
            totals[member] = fma(sums[member], factor, totals[member]);
            sums[member] = vec4(0);
          }
        }
      }
    }
  }

#if ROW_SCALE_BYTES
  block = tile;
  const vec4 row_scale = ROW_SCALE_BYTES == 2 ? f16(0) : uintBitsToFloat(u32(0));
  [[unroll]] for (uint member = 0; member < kGroupRoutes; ++member) totals[member] *= row_scale;
#endif
  [[unroll]] for (uint member = 0; member < kGroupRoutes; ++member) parts[member * kThreads + thread] = totals[member];
  barrier();
  const uint member = thread / kStripVectors;
  if (member >= group.w) return;
  precise vec4 result = vec4(0);
  for (uint part = 0; part < kParts; ++part) result += parts[member * kThreads + part * kStripVectors + vector];

  const uvec4 route = job.at[job.routes + group.z + member];  // its place in the caller's order, its token, its weight
  const float weight = projection.is_weighted ? uintBitsToFloat(route.z) : 1;
  result *= uintBitsToFloat(Words(expert).at[offsets.z / 4]) * (projection.is_down ? 1 : weight);
  if (projection.has_bias && (vector < 4 || second_tile)) {
    result += uintBitsToFloat(Quads(expert).at[offsets.y / 16 + vector]);
  }
  result *= projection.is_down ? weight : 1;
  target[route.x * vectors_of(projection.rows) + strip * kStripVectors + vector] = floatBitsToUint(result);
}
