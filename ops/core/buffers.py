"""Memory of our own that kernels can use."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np

from .elements import UINT8, DType

Array = np.ndarray[Any, np.dtype[Any]]

ALIGNMENT = 64
# Readable bytes after each buffer of our own, so that kernels may load whole vectors.
SLACK = 256


def allocate(nbytes: int) -> Array:
    """Zeroed bytes, aligned and followed by SLACK."""
    return aligned((nbytes,), UINT8)


def aligned(shape: tuple[int, ...], dtype: DType) -> Array:
    block: Any = np.zeros(math.prod(shape) * dtype.itemsize + ALIGNMENT + SLACK, UINT8)
    start = ctypes.addressof(ctypes.c_char.from_buffer(block))  # much quicker than `block.ctypes`
    return np.ndarray(shape, dtype, block, -start % ALIGNMENT)
