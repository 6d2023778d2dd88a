// What every stage of a pass sees. Mirrored in runtime/pass.h. Offsets and sizes count vectors of 16 bytes.
#extension GL_EXT_control_flow_attributes : require

const uint kThreads = 128;  // the most that every device allows
layout(local_size_x = kThreads) in;

layout(set = 0, binding = 0) readonly buffer Job {
  uvec4 grids[6];
  uint size, groups, routes, tokens;  // the last three are where those tables start in `at`
  uint x;                             // where the inputs start in the whole job
  uvec4 at[];
} job;

layout(set = 0, binding = 1) readonly buffer Source { uvec4 source[]; };
layout(set = 0, binding = 2) buffer Target { uvec4 target[]; };

const uint kNan = 0x7fc00000;

// Rows are padded with zeros to whole steps of 32 columns.
uint steps_of(uint columns) { return (columns + 31) / 32; }
uint vectors_of(uint columns) { return 8 * steps_of(columns); }
