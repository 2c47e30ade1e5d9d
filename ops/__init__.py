"""Operators: what each accepts, its output shapes, and the steps and kernels that compute it."""
