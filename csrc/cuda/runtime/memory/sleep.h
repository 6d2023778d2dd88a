// Device memory that can be given back while a server sleeps. It keeps its addresses, so graphs stay valid.
#pragma once

#include <cstddef>
#include <span>

namespace moe::gpu {

// Sets whether later allocations can be given back. If not, they come from cudaMalloc, which asks less of a driver.
void allow_sleep(bool is_allowed);

// Allocates on the current device. Returns null if sleep is not allowed, or for less than one of the driver's pages.
void* allocate_releasable(size_t bytes);
// Frees such an allocation. Returns false if `start` came from elsewhere.
bool free_releasable(void* start);

// `refilled` has the starts of the allocations that the caller will fill again itself. The others are saved in RAM.
// This returns the bytes of RAM that those would take.
size_t bytes_to_save(int device, std::span<const void* const> refilled);
// Gives the memory back, and returns its size.
size_t release_memory(int device, std::span<const void* const> refilled);

// Puts memory behind the same addresses again, with what was saved. After a failure, it may be called again.
void restore_memory(int device);
// Throws if the device's memory has been given back.
void require_awake(int device);

}  // namespace moe::gpu
