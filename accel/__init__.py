"""A TensorFlow Lite delegate whose kernels Numba compiles for the CPU at hand."""

from .delegate import Delegate
from .library import library_path

__all__ = ["Delegate", "library_path"]
