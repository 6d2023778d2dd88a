"""What runs packed experts. `base` is the interface, and each folder is one back end, found by `registry`."""
