"""Compiles, caches and loads the native libraries."""
