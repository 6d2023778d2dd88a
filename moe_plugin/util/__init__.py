"""Errors, the log, argument checks, and amounts of memory."""
