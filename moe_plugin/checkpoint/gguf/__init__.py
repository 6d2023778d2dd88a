"""GGUF files: finds and parses them, reads their experts, and checks that they belong to the model."""
