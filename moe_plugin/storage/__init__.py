"""Packed experts: their layout, and the memory that holds them."""
