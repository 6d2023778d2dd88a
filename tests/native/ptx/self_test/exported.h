#pragma once

// Marks a function that tests/kernels/cuda/ptx/test_interpreter.py calls.
#define EXPORTED extern "C" __attribute__((visibility("default")))
