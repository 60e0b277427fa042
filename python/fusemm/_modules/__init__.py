"""PyTorch modules whose weights are Quantized, and the functions that put them into a model."""
