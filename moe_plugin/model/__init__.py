"""What a model needs of memory, from its config and its tensors' headers. No weight is read."""
