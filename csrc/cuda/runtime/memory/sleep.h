// Device memory that can be given back while a server sleeps. It keeps its addresses, so graphs stay valid.
#pragma once

#include <cstddef>
#include <span>

namespace moe::gpu {

// Applies to later allocations. Otherwise they come from cudaMalloc, which asks less of a driver.
void allow_sleep(bool is_allowed);

// On the current device. Null if sleep is not allowed, or if that is less than one of the driver's pages.
void* allocate_releasable(size_t bytes);
// Returns false if `start` came from elsewhere.
bool free_releasable(void* start);

// These take the starts of the allocations that the caller will fill again itself. The others wait in RAM.
size_t bytes_to_save(int device, std::span<const void* const> refilled);
size_t release_memory(int device, std::span<const void* const> refilled);

// After a failure, it may be called again.
void restore_memory(int device);
void require_awake(int device);

}  // namespace moe::gpu
