"""Numba kernels. Only the compiler imports them, so that a warm start needs no Numba."""
