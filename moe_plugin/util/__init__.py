"""Errors, the log, argument checks, amounts of memory, and other small helpers."""
