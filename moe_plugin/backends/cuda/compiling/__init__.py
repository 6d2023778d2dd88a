"""Finds nvcc, and builds the CUDA libraries with it."""
