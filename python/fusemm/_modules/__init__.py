"""Layers of PyTorch models that run on fusemm, and the functions that put them into a model."""
