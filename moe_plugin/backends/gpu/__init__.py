"""What the GPU back ends share: split layers, their torch op, and uploads of experts."""
