// Copies the job into the device's own memory, so that it crosses the bus once.
#version 450
#include "pass.glsl"

void main() {
  const uint index = gl_GlobalInvocationID.x;
  if (index < job.size) target[index] = source[index];
}
