"""Serves a whole model from a GGUF file, with only the config and the tokenizer of the original."""
