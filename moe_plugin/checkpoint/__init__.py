"""Reads models: their configs, the dialects in which they store experts, and GGUF files. It runs nothing."""
