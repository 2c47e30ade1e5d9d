"""Kernels, plans and weights on disk."""
