"""Takes an engine's CUDA-mode Python from its flags to a decode step, on a card that exists only on paper."""
