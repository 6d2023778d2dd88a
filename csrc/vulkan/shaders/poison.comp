// Fills what the next stage should write with NaN, so that leaving any of it shows.
#version 450
#include "pass.glsl"

void main() {
  const uint index = gl_GlobalInvocationID.x;
  if (index < target.length()) target[index] = uvec4(kNan);
}
