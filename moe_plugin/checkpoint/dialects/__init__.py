"""One file for each way in which checkpoints store experts. `checkpoint/dialects/base.py` has the interface."""
