"""Reads weights as others store them: safetensors checkpoints, GGUF files, and both on Hugging Face."""
