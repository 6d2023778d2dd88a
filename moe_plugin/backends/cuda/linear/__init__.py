"""Linear layers that stay packed on a CUDA device."""
