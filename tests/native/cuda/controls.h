// The settings and counters of the emulated GPU.
#pragma once

#include <atomic>
#include <cstdint>

// What tests set and read. Mirrored in tests/support/devices/emulated_gpu.py.
struct Controls {
  using Number = std::atomic<int64_t>;

  Number capacity{int64_t{1} << 34};
  Number refuses_registering, refuses_host_allocating, lacks_memory_operations, cannot_capture_memory_operations;
  Number garbles_copies;  // each stops half way, and fails
  Number holds_copies;    // none ends
  Number copy_delay_us, kernel_delay_us;
  Number is_paused;       // no stream starts anything
  Number ignores_events;  // for negative controls
  // Kernels and copies are checked and ordered but not run, so a rehearsal of any size touches next to no memory.
  Number is_hollow;
  Number runs_next_kernels;             // so many run even if it is hollow
  Number link_bytes_per_us, kernel_us;  // for the modelled clock
  Number page_table_bytes_per_gib;      // of device memory, for host memory that is pinned
  Number pin_limit{INT64_MAX};          // for all of it together
  Number waits_go_wrong;                // a Trouble
  Number evaluates_waits_early;         // before the kernels and copies ahead of them in their stream have run
  Number launches_block;                // that of a graph returns only when the graph has run

  Number device_bytes, pinned_bytes;  // at present
  Number allocations, synchronizations, kernels, copied_bytes, host_functions, waits_for_memory;
  Number forbidden_calls;  // from a host function, or from a thread that a stream may be waiting for
  Number host_bytes_read, host_bytes_written;  // by kernels
  Number shared_host_reads;                    // of a word that the same launch has read before
  Number pageable_bytes;                       // copied from memory that is not pinned
  Number contexts;                             // a bit for each device that has one
  Number modelled_ns, modelled_link_ns;  // when all that has been enqueued ends, and how much of that the link is busy
  Number graph_nodes;                    // in the latest capture
};

// What stream memory operations do instead of their job.
enum Trouble { kNoTrouble, kWritesAreLost, kWaitsMissTheCpu, kWaitsFail, kWaitsNeverEnd };
