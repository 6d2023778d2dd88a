"""Reads a quantization config, to find the dialect of each module."""
