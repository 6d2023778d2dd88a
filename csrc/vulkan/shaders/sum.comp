// Adds up each token's routes, in the caller's order.
#version 450
#include "pass.glsl"

layout(push_constant) uniform Arguments { uint width; };

void main() {
  const uint vector = gl_GlobalInvocationID.x;
  const uint token = gl_WorkGroupID.y;
  const uint vectors = vectors_of(width);
  if (vector >= vectors) return;
  const uvec2 routes = job.at[job.tokens + token].xy;
  precise vec4 total = vec4(0);
  for (uint route = routes.x; route < routes.y; ++route) total += uintBitsToFloat(source[route * vectors + vector]);
  target[token * vectors + vector] = floatBitsToUint(total);
}
