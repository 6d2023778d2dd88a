"""Each module has a `run(gpu, sizes)` that yields findings. It runs in a process of its own."""
