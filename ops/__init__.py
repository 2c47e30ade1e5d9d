"""Operators: what each accepts, its output shapes, and the kernel calls that compute it."""
