"""Dynamic quantization of a hybrid operator's input."""
