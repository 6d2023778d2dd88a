"""The CPU's compiled libraries and thread pool. Every back end needs them, to pack weights."""
