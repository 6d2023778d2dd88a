"""A model's dense weights: expanded for an engine that has no kernel for them, or quantized onto our own kernels."""
