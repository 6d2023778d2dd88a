"""Packed weights: their layout, the memory that holds them, and the store that keeps them on disk."""
