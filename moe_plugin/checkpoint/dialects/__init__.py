"""One file for each way in which checkpoints store experts. `checkpoint/dialect.py` has the interface."""
