"""The dense weights of a model: taken from a GGUF file or quantized while loading, and kept packed or expanded."""
