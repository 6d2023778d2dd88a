"""What the host offers: cores, memory and instruction sets."""
