"""Quantizing by two multiplies in place of a division, where that is shown to round alike."""

from __future__ import annotations

import numpy as np

from ..core.buffers import Array
from ..core.elements import FLOAT32, INT32

_STEPS = 256  # either way from the zero point; beyond them a byte saturates
_NEIGHBOURS = 4  # floats on each side of a tie


def split_inverse(scale: np.float32) -> tuple[float, float] | None:
    """`high` and `low`, with which `fma(x, high, x * low)` has the level of `x / scale`.

    Both sides rise with `x`, so they agree everywhere if they do around each step. Neither factor
    is zero or negative, so an infinity stays one.
    """
    if not 2.0**-60 < scale < 2.0**60:
        return None
    inverse = 1 / float(scale)
    high = np.float32(inverse)
    high = high if float(high) < inverse else np.nextafter(high, np.float32(0))
    low = np.float32(inverse - float(high))
    ties = ((np.arange(_STEPS) + 0.5) * float(scale)).astype(FLOAT32).view(INT32)
    values = (ties[:, None] + np.arange(-_NEIGHBOURS, _NEIGHBOURS + 1, dtype=INT32)).view(FLOAT32)
    # Float64 holds the product exactly. The sum may round, so it is tried a step to each side.
    sums = values.astype(float) * float(high) + values * low
    wanted = _rounded(values / scale)
    sides = (np.nextafter(sums, toward).astype(FLOAT32) for toward in (0, np.inf))
    agree = all(np.array_equal(_rounded(side), wanted) for side in sides)
    return (float(high), float(low)) if agree else None


def _rounded(quotients: Array) -> Array:
    return np.floor(quotients.astype(float) + 0.5)
