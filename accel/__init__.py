"""A TensorFlow Lite delegate whose kernels Numba compiles for the CPU at hand."""

from .delegate import Delegate

__all__ = ["Delegate"]
