// What tests/support/devices/interpreted_gpu.py calls, apart from CUDA's own functions.
#include "device.h"
#include "disorder.h"
#include "memory/global_memory.h"

#pragma GCC visibility push(default)
extern "C" {

void ptx_set_disordered(bool is_disordered) { ptx::is_disordered = is_disordered; }

// Returns the first fault, or an empty text, and lets the device go on.
const char* ptx_take_fault() {
  static std::string taken;
  const std::lock_guard lock(ptx::device.mutex);
  taken = std::exchange(ptx::device.fault, "");
  return taken.c_str();
}

// Returns a line for each kernel that has run since the last call: its name and its lines of source, with tabs.
const char* ptx_take_trace() {
  static std::string trace;
  const std::lock_guard lock(ptx::device.mutex);
  trace.clear();
  for (auto& [stub, function] : ptx::device.functions) {
    if (!function.executable) continue;
    const std::set<std::string> lines = function.executable->take_lines_run();
    if (lines.empty()) continue;
    trace += function.executable->demangled_name();
    for (const std::string& line : lines) trace += '\t' + line;
    trace += '\n';
  }
  return trace.c_str();
}

void ptx_lend(const void* start, size_t bytes) {
  const std::lock_guard lock(ptx::device.mutex);
  ptx::global_memory.lend(start, bytes);
}

void ptx_take_back(const void* start) {
  const std::lock_guard lock(ptx::device.mutex);
  ptx::global_memory.take_back(start);
}

}  // extern "C"
#pragma GCC visibility pop
