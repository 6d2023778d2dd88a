"""What the GPU back ends share: split layers, their torch ops, and uploads of experts."""
