"""What a model needs of RAM and VRAM, from its config and headers. It serves `moe-plugin plan` and `auto`."""
