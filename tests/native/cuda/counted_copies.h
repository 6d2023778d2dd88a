// Sends calls of memcpy, memmove and memset to bus.cpp, which counts them. The compiler reports no access that it
// leaves to the C library.
#pragma once

extern "C" {
void* memcpy(void*, const void*, __SIZE_TYPE__) noexcept __asm__("counted_memmove");
void* memmove(void*, const void*, __SIZE_TYPE__) noexcept __asm__("counted_memmove");
void* memset(void*, int, __SIZE_TYPE__) noexcept __asm__("counted_memset");
}
