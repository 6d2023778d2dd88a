"""The checks against float64 that every kernel must pass, on the user's own hardware, before it is trusted."""
