"""Reads the tensors of a GGUF file that are not routed experts, and leaves its matrices quantized."""
