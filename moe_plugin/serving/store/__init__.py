"""A server's use of the store: finds and writes its layers there, and gives them RAM."""
