"""Checks and measures the CUDA back end on a real GPU; see scripts/check-gpu.

The first process imports nothing beyond the standard library, so that it outlives whatever goes wrong in a part.
"""
